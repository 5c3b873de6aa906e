"""What changed under names that JAX kept, with the release that changed it.

A behaviour's name is a sentence that was true until then. `nox -s census` holds these dates to
what each release really does.
"""

from __future__ import annotations

from collections.abc import Iterator

from pmap_compat._older.entry import Entry, Kind, Level
from pmap_compat._older.versions import OLDEST, parse_version

# Options whose default went from False to True, and so changed results.
SWITCHED_ON = ("jax_accurate_erf_inv", "jax_softmax_custom_jvp", "jax_threefry_partitionable")

_OTHER_SAMPLES = "expect other samples"


def _took_lists(functions: str) -> dict[str, str]:
    return {f"jax.numpy.{name} takes lists": "pass arrays" for name in functions.split()}


# By the last release that had them and the first that lacks them. Each has what to write today.
_RESTORED = {
    ("0.2.23", "0.2.24"): _took_lists("take"),
    ("0.2.25", "0.2.26"): {"jax.ops.segment_sum clamps indices in its gradient": "clip the ids"},
    ("0.2.26", "0.2.27"): {"jax.numpy.unique keeps every NaN": "pass equal_nan=False"},
    ("0.3.1", "0.3.2"): _took_lists("broadcast_arrays broadcast_to"),
    ("0.3.4", "0.3.5"): {"jax.Array.copy gives a NumPy array": "use numpy.asarray"},
    ("0.3.7", "0.3.8"): {
        "jax.Array.at clamps indices in its gradient": "clip the indices",
        "jax.numpy.take clamps indices": "pass mode='clip'",
        "jax.scipy.linalg.qr gives R alone, not in a tuple": "add [0] for mode='r'",
    },
    ("0.3.13", "0.3.14"): {"copy.deepcopy gives a NumPy array": "use numpy.array"},
    ("0.4.3", "0.4.4"): {
        "jax.jit keeps the trace level of its caller": "use the library's own jit"
    },
    ("0.4.4", "0.4.5"): {"jax.random.t draws twice from one key": _OTHER_SAMPLES},
    ("0.4.5", "0.4.6"): {"jax.nn.relu6 has the gradient 0.5 at its corners": "use jax.numpy.clip"},
    ("0.4.6", "0.4.7"): {"jax.random.uniform draws 16 bits for bfloat16": _OTHER_SAMPLES},
    ("0.4.8", "0.4.9"): {"jax.scipy.special.xlogy has no gradient at zero": "use jax.numpy.where"},
    ("0.4.11", "0.4.12"): {"jax.nn.softmax fills the places that it masks": "mask the result"},
    ("0.4.12", "0.4.13"): {"jax.numpy.power has a gradient at 0 ** 0.0": "use an integer exponent"},
    ("0.4.13", "0.4.14"): {"jax.random.gamma scales small shapes by u, not 1 - u": _OTHER_SAMPLES},
    ("0.4.23", "0.4.24"): {
        "jax.numpy.sign of a complex number is real": "take the sign of the real part",
        "jax.numpy.unique gives a flat inverse": "call ravel() on the inverse",
    },
    ("0.4.24", "0.4.25"): {"jax.Array of one element converts to a number": "use x.item()"},
    ("0.4.25", "0.4.26"): {"jax.vmap draws from each rbg key": "use jax.lax.map over the keys"},
    ("0.4.26", "0.4.27"): {
        "jax.Array.astype ignores the imaginary part for bool": "write x.real != 0",
        "jax.Array.device is a method": "use x.device, with no call",
        "jax.experimental.array_serialization notes the dtype": "upgrade Orbax",
        "jax.pure_callback passes NumPy arrays": "call numpy.asarray on the callback's arguments",
    },
    ("0.4.27", "0.4.28"): {"jax.numpy.argsort takes kind": "leave it out: sorts are stable"},
    ("0.4.30", "0.4.31"): {
        "collections has Mapping and its kin, as in Python 3.9": "use collections.abc",
        "jax.numpy.floor gives floats for integers": "convert the integers first",
        "numpy has float and int, as in NumPy 1.23": "use Python's own types",
    },
    ("0.4.33", "0.4.34"): {
        "jax.pmap's shards lack the mapped axis": "read shard.data[0], or x[i]",
        "jax.tree_util.tree_map takes None as a prefix": "pass is_leaf=lambda x: x is None",
    },
    ("0.4.34", "0.4.35"): {"jax.numpy.isscalar is false for arrays": "use numpy.isscalar"},
    ("0.4.35", "0.4.36"): {
        "jax.core.axis_frame gives a frame": "use jax.lax.axis_size",
        "jax.core.find_top_trace passes over vmap and grad": (
            "compare jax.extend.core.get_opaque_trace_state() values"
        ),
        "jax.scipy.linalg.toeplitz flattens its arguments": "call ravel() on them",
        "jax.scipy.special.gamma is infinite at negative integers": "use jax.numpy.where",
    },
    ("0.4.38", "0.5.0"): {
        "jax.numpy.linalg.solve reads a matrix as a batch of vectors": (
            "write solve(a, b[..., None])[..., 0]"
        ),
        "jax.stages.Compiled.cost_analysis gives a list": "drop the [0]",
        "jax_threefry_partitionable is off": "set jax_threefry_partitionable to False",
    },
    ("0.5.0", "0.5.1"): {"jax.core.unmapped_aval takes an axis name": "leave the name out"},
    ("0.5.3", "0.6.0"): {
        **_took_lists("dstack"),
        "jax.extend.core.Var can be sorted": "key the dict by each variable's position",
        "jax.pure_callback is sequential under vmap": "pass vmap_method='sequential'",
    },
    ("0.6.0", "0.6.1"): {"jax.sharding.PartitionSpec is a tuple": "use tuple(spec)"},
    ("0.6.2", "0.7.0"): {
        "dataclasses take an array as a default, as in Python 3.10": "use default_factory",
        "functools copies no __type_params__, as in Python 3.10": "let the wrapper take it",
        "jax.experimental.layout.Layout pairs a layout with a sharding": "use Format",
        "jax.extend.core.Primitive takes parameters that cannot be hashed": (
            "upgrade the library that defines it, which is often Equinox"
        ),
    },
    ("0.7.1", "0.7.2"): {
        "jax.random.randint draws narrow integers at their own width": _OTHER_SAMPLES,
        "numpy has float_ and product, as in NumPy 1": "use the names of NumPy 2",
    },
    ("0.7.2", "0.8.0"): {
        "jax.ShapeDtypeStruct loads from its old pickles": "save its shape and dtype instead",
        "jax.numpy.cov reads one row as one variable": "pass rowvar=True for a single row",
    },
    ("0.8.3", "0.9.0"): {"jax.make_mesh makes Auto axes": "pass axis_types"},
    ("0.9.1", "0.9.2"): {
        "jax.extend.core.Primitive.get_bind_params gives a pair": "expect the parameters alone",
        "jax.numpy.arange counts on the host": "use numpy.arange",
    },
    ("0.9.2", "0.10.0"): {
        **_took_lists("atleast_1d atleast_2d atleast_3d column_stack hstack vstack"),
        "jax.scipy.fft.dctn takes s for the first axes": "pass axes",
        "jax.scipy.stats.rankdata gives integers": "convert the ranks",
        "jax.sharding.PartitionSpec equals a tuple": "use tuple(spec)",
    },
    ("0.10.2", "0.11.0"): {
        "jax.numpy.empty gives zeros": "use jax.numpy.zeros and zeros_like",
    },
    ("0.11.0", "0.11.1"): {
        "jax.extend.core.ClosedJaxpr takes jaxpr by name": "pass it by position",
        "jax.interpreters.partial_eval.trace_to_jaxpr_dynamic separates constants": (
            "expect the constants first among the jaxpr's invars"
        ),
        "jax.numpy.meshgrid gives a list": "wrap the result in list()",
    },
    ("0.11.2", "0.12.0"): {
        "jax.numpy.cross takes plane vectors": "add a third component of zero",
        "jax.numpy.hypot has a gradient at the origin": "keep the origin out with jax.numpy.where",
    },
    ("0.12.0", "0.12.1"): {
        "jax.random.poisson keeps the last accepted draw": _OTHER_SAMPLES,
        "jax_accurate_erf_inv is off": "set jax_accurate_erf_inv to False",
        "jax_softmax_custom_jvp is off": "set jax_softmax_custom_jvp to False",
    },
}

# Today's JAX raises an error for each of these, so none can change an answer unseen.
_REFUSED = {
    ("0.4.35", "0.4.36"): {"jax.core.Tracer is hashable": "use id(x) as the key"},
    ("0.6.0", "0.6.1"): {"jax.ShapeDtypeStruct is mutable": "use its update method"},
    ("0.7.2", "0.8.0"): {
        "jax.jit takes objects with __jax_array__": (
            "convert them with jax.numpy.asarray, or make them pytrees"
        ),
        "jax.numpy.zeros takes an array as a dtype": "pass x.dtype",
    },
}


def changed_behaviours() -> Iterator[Entry]:
    """The latest change first, so that patches in this order undo JAX's history step by step."""
    for table, level in ((_RESTORED, Level.WRITTEN_FOR), (_REFUSED, None)):
        for releases, changes in reversed(table.items()):
            last, gone = map(parse_version, releases)
            for name, advice in changes.items():
                yield Entry(Kind.BEHAVIOUR, name, OLDEST, last, gone, level, advice=advice)
