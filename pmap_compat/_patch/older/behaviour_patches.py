"""Which patch restores each behaviour of the table in `pmap_compat._older.behaviours`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import jax
import numpy as np

from pmap_compat._jax import old_homes
from pmap_compat._older import Entry, Kind, Version
from pmap_compat._older.entry import within
from pmap_compat._patch.ledger import Ledger
from pmap_compat._patch.older import (
    array_behaviours,
    callers,
    forms,
    jaxprs,
    numerics,
    pickles,
    python_and_numpy,
    samplers,
    signatures,
    trace_levels,
)
from pmap_compat._patch.older.signatures import Function
from pmap_compat._patch.serving import serve

_Wrappers = dict[str, dict[str, Function]]


def restore(entries: Iterable[Entry], ledger: Ledger) -> None:
    for entry in entries:
        name = entry.name
        is_apart = name.endswith(" is off") or name in python_and_numpy.PATCHES
        if entry.kind is not Kind.BEHAVIOUR or is_apart:
            continue
        if name in _NUMBERS:
            for function, wrapper in _NUMBERS[name].items():
                callers.wrap(ledger, function, wrapper)
        elif name in _FORMS:
            for function, wrapper in _FORMS[name].items():
                callers.wrap(ledger, function, wrapper, entry.gone)
        elif name in _FORM_PATCHES:
            _FORM_PATCHES[name](ledger, entry.gone)
        elif name in _RULES:
            _RULES[name](ledger)
            jax.clear_caches()  # JAX has compiled its own functions by the other rule.
            ledger.on_undo(jax.clear_caches)
        elif name in _PATCHES:
            _PATCHES[name](ledger)
        else:
            for function, wrapper in (_LENIENT.get(name) or _taking_lists(name)).items():
                signatures.wrap(ledger, function, wrapper)


def _taking_lists(name: str) -> dict[str, Function]:
    function, _, sentence = name.partition(" ")
    assert sentence == "takes lists", name
    if function.endswith("stack"):
        return {function: forms.stack_lists}
    takes_only_arrays = "atleast" in function or function.endswith("broadcast_arrays")
    return {function: forms.each_from_a_list if takes_only_arrays else forms.first_from_a_list}


def _each(owner: str, names: str, wrapper: Function) -> dict[str, Function]:
    return dict.fromkeys(within(owner, names), wrapper)


def _in_core(name: str, function: Function) -> Callable[[Ledger], None]:
    return lambda ledger: serve(ledger, "jax.core", {name: lambda: function}, replace=True)


# Other values, for the program and all its libraries.
_NUMBERS: _Wrappers = {
    "jax.Array.astype ignores the imaginary part for bool": {
        "jax.Array.astype": numerics.astype,
        "jax.numpy.astype": numerics.astype,
    },
    "jax.nn.relu6 has the gradient 0.5 at its corners": {
        "jax.nn.relu6": numerics.relu6,
        "jax.nn.hard_sigmoid": numerics.hard_sigmoid,
        **_each("jax.nn", "hard_silu hard_swish", numerics.hard_silu),
    },
    "jax.nn.softmax fills the places that it masks": {
        "jax.nn.softmax": numerics.softmax,
        "jax.nn.log_softmax": numerics.log_softmax,
    },
    "jax.numpy.arange counts on the host": {"jax.numpy.arange": numerics.arange},
    "jax.numpy.cov reads one row as one variable": _each(
        "jax.numpy", "corrcoef cov", numerics.covariance
    ),
    "jax.numpy.empty gives zeros": {
        "jax.numpy.empty": numerics.zeros,
        "jax.numpy.empty_like": numerics.zeros_like,
    },
    "jax.numpy.hypot has a gradient at the origin": {"jax.numpy.hypot": numerics.hypot},
    "jax.numpy.sign of a complex number is real": {
        "jax.numpy.sign": numerics.sign,
        "jax.nn.logsumexp": numerics.logsumexp,
        "jax.scipy.special.logsumexp": numerics.logsumexp,
    },
    "jax.numpy.take clamps indices": {
        "jax.Array.take": numerics.take,
        "jax.numpy.take": numerics.take,
        "jax.numpy.take_along_axis": numerics.take_along_axis,
    },
    "jax.numpy.unique keeps every NaN": {"jax.numpy.unique": numerics.unique_with_every_nan},
    "jax.ops.segment_sum clamps indices in its gradient": {"jax.ops.segment_sum": numerics.scatter},
    "jax.random.poisson keeps the last accepted draw": {"jax.random.poisson": samplers.poisson},
    "jax.random.randint draws narrow integers at their own width": {
        "jax.random.randint": samplers.randint
    },
    "jax.random.t draws twice from one key": {"jax.random.t": samplers.student},
    "jax.scipy.special.gamma is infinite at negative integers": {
        "jax.scipy.special.gamma": functools.partial(numerics.at_poles, np.inf),
        "jax.scipy.special.gammasgn": functools.partial(numerics.at_poles, 0.0),
    },
    "jax.scipy.special.xlogy has no gradient at zero": _each(
        "jax.scipy.special", "xlog1py xlogy", numerics.xlogy
    ),
}

# Other shapes and types. A library that requires a JAX with the new form keeps that.
_FORMS: _Wrappers = {
    "copy.deepcopy gives a NumPy array": {"jax.Array.__deepcopy__": array_behaviours.numpy_copy},
    "jax.Array.copy gives a NumPy array": {"jax.Array.copy": array_behaviours.numpy_copy},
    "jax.make_mesh makes Auto axes": {"jax.make_mesh": forms.make_mesh},
    "jax.numpy.argsort takes kind": {
        **_each("jax.Array", "argsort sort", forms.without_kind),
        **_each("jax.numpy", "argsort sort", forms.without_kind),
    },
    "jax.numpy.floor gives floats for integers": _each(
        "jax.numpy", "ceil fix floor trunc", numerics.on_floats
    ),
    "jax.numpy.isscalar is false for arrays": {"jax.numpy.isscalar": forms.isscalar},
    "jax.numpy.linalg.solve reads a matrix as a batch of vectors": _each(
        "jax", "numpy.linalg.solve scipy.linalg.solve", forms.solve
    ),
    "jax.numpy.meshgrid gives a list": _each(
        "jax.numpy", "atleast_1d atleast_2d atleast_3d broadcast_arrays meshgrid", forms.as_list
    ),
    "jax.numpy.unique gives a flat inverse": {"jax.numpy.unique": forms.unique},
    "jax.pure_callback passes NumPy arrays": _each(
        "jax", "debug.callback experimental.io_callback pure_callback", forms.with_numpy_arguments
    ),
    "jax.scipy.fft.dctn takes s for the first axes": _each(
        "jax.scipy.fft", "dctn idctn", forms.dctn
    ),
    "jax.scipy.linalg.qr gives R alone, not in a tuple": {"jax.scipy.linalg.qr": forms.qr},
    "jax.scipy.linalg.toeplitz flattens its arguments": {
        "jax.scipy.linalg.toeplitz": forms.toeplitz
    },
    "jax.scipy.stats.rankdata gives integers": {"jax.scipy.stats.rankdata": forms.rankdata},
}
_FORM_PATCHES: dict[str, Callable[[Ledger, Version], None]] = {
    "jax.pmap's shards lack the mapped axis": array_behaviours.restore_shard_rank,
    "jax.sharding.PartitionSpec equals a tuple": array_behaviours.restore_spec_equality,
    "jax.sharding.PartitionSpec is a tuple": array_behaviours.restore_spec_as_tuple,
}

# Rules inside JAX, which the program reaches through many functions.
_RULES: dict[str, Callable[[Ledger], None]] = {
    "jax.numpy.power has a gradient at 0 ** 0.0": numerics.restore_power_gradient,
    "jax.random.gamma scales small shapes by u, not 1 - u": samplers.restore_gamma,
    "jax.random.uniform draws 16 bits for bfloat16": samplers.restore_bfloat16,
    "jax.vmap draws from each rbg key": samplers.restore_mapped_rbg,
}

# These only take or give more than today's functions do, so every caller may have them.
_LENIENT: _Wrappers = {
    "jax.experimental.array_serialization notes the dtype": {
        old_homes.CHECKPOINT_METADATA: forms.with_dtype
    },
    "jax.interpreters.partial_eval.trace_to_jaxpr_dynamic separates constants": {
        "jax.interpreters.partial_eval.trace_to_jaxpr_dynamic": jaxprs.trace_to_jaxpr
    },
    "jax.numpy.cross takes plane vectors": {"jax.numpy.cross": forms.cross},
    "jax.pure_callback is sequential under vmap": {"jax.pure_callback": forms.sequential},
    "jax.tree_util.tree_map takes None as a prefix": _each(
        "jax", "tree.map tree_util.tree_map", forms.tree_map
    ),
}
_PATCHES: dict[str, Callable[[Ledger], None]] = {
    "jax.Array of one element converts to a number": array_behaviours.restore_conversions,
    "jax.Array.at clamps indices in its gradient": lambda ledger: callers.wrap_method(
        ledger, old_homes.indexed_array_class(), "add", numerics.scatter
    ),
    "jax.Array.device is a method": lambda ledger: ledger.set(
        jax.Device, "__call__", lambda device: device
    ),
    "jax.ShapeDtypeStruct loads from its old pickles": lambda ledger: ledger.set(
        jax.ShapeDtypeStruct, "__setstate__", pickles.set_struct_state
    ),
    "jax.core.axis_frame gives a frame": _in_core("axis_frame", trace_levels.axis_frame),
    "jax.core.find_top_trace passes over vmap and grad": _in_core(
        "find_top_trace", trace_levels.find_top_trace
    ),
    "jax.core.unmapped_aval takes an axis name": _in_core("unmapped_aval", jaxprs.unmapped_aval),
    "jax.experimental.layout.Layout pairs a layout with a sharding": forms.restore_layout,
    "jax.extend.core.ClosedJaxpr takes jaxpr by name": jaxprs.restore_closed_jaxpr,
    "jax.extend.core.Primitive takes parameters that cannot be hashed": (
        jaxprs.restore_unhashable_parameters
    ),
    "jax.extend.core.Primitive.get_bind_params gives a pair": jaxprs.restore_bind_params,
    "jax.extend.core.Var can be sorted": jaxprs.restore_variable_order,
    "jax.jit keeps the trace level of its caller": _in_core(
        "find_top_trace", functools.partial(trace_levels.find_top_trace, jit_has_a_level=False)
    ),
    "jax.stages.Compiled.cost_analysis gives a list": forms.restore_cost_list,
}
