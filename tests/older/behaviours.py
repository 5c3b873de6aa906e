"""What JAX changed under names that it kept. Each probe is true where the old behaviour holds.

The census runs these on every release to date each change, and the tests run them under
`written_for`. Expected numbers are those of JAX 0.4.13.
"""

import pickle
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

ONE = np.ones(1, np.float32)


class Wrapped:
    def __jax_array__(self):
        return jnp.ones(2)


def with_old_generator(draw):
    with jax.threefry_partitionable(False):
        return draw(random.PRNGKey(3)).tolist()


def has_custom_jvp(function):
    return "custom_jvp" in str(jax.make_jaxpr(function)(ONE))


def is_zeros(function):
    return "empty" not in str(jax.make_jaxpr(function)()) and not function().any()


def reshapes_a_struct():
    struct = jax.ShapeDtypeStruct((1,), "float32")
    struct.shape = (2,)
    return True


def loads_a_struct():
    """A struct of shape (2,), in the form in which old releases pickled it."""
    state = {"shape": (2,), "dtype": np.dtype("float32"), "sharding": None}
    parts = pickle.dumps((None, state), 2)[2:-1]
    return pickle.loads(b"\x80\x02cjax\nShapeDtypeStruct\n)\x81" + parts + b"b.").shape == (2,)


def separates_constants():
    def count_inputs(constant):
        wrapped = import_module("jax.extend.linear_util").wrap_init(lambda x: [x + constant])
        trace = import_module("jax.interpreters.partial_eval").trace_to_jaxpr_dynamic
        return len(trace(wrapped, [constant.aval])[0].invars)

    return jax.jit(count_inputs)(1.0) == 1


def binds_a_dict():
    primitive = import_module("jax.extend.core").Primitive("scale")
    primitive.def_abstract_eval(lambda x, by: x)
    mlir = import_module("jax.interpreters.mlir")
    rule = mlir.lower_fun(lambda x, by: x * by["factor"], multiple_results=False)
    mlir.register_lowering(primitive, rule)
    return jax.jit(lambda x: sum(primitive.bind(x, by={"factor": n}) for n in (2, 3)))(ONE) == 5


def vmapped_rbg():
    with jax.default_prng_impl("rbg"):
        keys = random.split(random.PRNGKey(1))
        return jax.vmap(random.uniform)(keys)[1] == random.uniform(keys[1])


PROBES = {
    "jax_threefry_partitionable is off": lambda: not jax.config.jax_threefry_partitionable,
    "jax_softmax_custom_jvp is off": lambda: not has_custom_jvp(jax.nn.softmax),
    "jax_accurate_erf_inv is off": lambda: not jax.config.values.get("jax_accurate_erf_inv"),
    "jax.numpy.empty gives zeros": lambda: is_zeros(lambda: jnp.empty(3)),
    "jax.numpy.empty_like gives zeros": lambda: is_zeros(lambda: jnp.empty_like(ONE)),
    "jax.random.randint draws narrow integers at their own width": lambda: (
        with_old_generator(lambda key: random.randint(key, (12,), 0, 100, "uint8"))[:4]
        == [6, 0, 98, 90]
    ),
    "jax.random.poisson keeps the last accepted draw": lambda: (
        with_old_generator(lambda key: random.poisson(key, abs(np.linspace(-18, 18, 12))))
        == [15, 12, 13, 9, 5, 3, 0, 4, 6, 11, 20, 10]
    ),
    "jax.numpy.hypot has a gradient at the origin": lambda: jax.grad(jnp.hypot)(0.0, 0.0) == 0.5,
    "jax.make_mesh makes Auto axes": lambda: "Explicit" not in str(jax.make_mesh((1,), ("x",))),
    "jax.stages.Compiled.cost_analysis gives a list": lambda: (
        jax.jit(jnp.add).lower(ONE, ONE).compile().cost_analysis()[0]["flops"] == 1
    ),
    "jax.experimental.layout.Layout pairs a layout with a sharding": lambda: (
        import_module("jax.experimental.layout").Layout(None, None).sharding is None
    ),
    "jax.core.unmapped_aval takes an axis name": lambda: (
        jax.core.unmapped_aval(2, "i", 0, jax.core.ShapedArray((3,), "float32")).shape == (2, 3)
    ),
    "jax.core.axis_frame gives a frame": lambda: (
        jax.vmap(lambda _: jax.core.axis_frame("i").size, axis_name="i")(ONE) == 1
    ),
    "jax.Array.device is a method": lambda: jnp.ones(1).device() == jax.devices()[0],
    "jax.interpreters.partial_eval.trace_to_jaxpr_dynamic separates constants": separates_constants,
    "jax.extend.core.Primitive takes parameters that cannot be hashed": binds_a_dict,
    "jax.pure_callback is sequential under vmap": lambda: (
        jax.vmap(lambda x: jax.pure_callback(np.negative, x, x))(ONE) == -1
    ),
    "jax.tree_util.tree_map takes None as a prefix": lambda: (
        jax.tree_util.tree_map(max, [None, 1], [(5, 6), 2]) == [None, 2]
    ),
    "jax.numpy.hstack takes lists": lambda: jnp.hstack([[1], [2]]).tolist() == [1, 2],
    "jax.numpy.vstack takes lists": lambda: jnp.vstack([[1], [2]]).tolist() == [[1], [2]],
    "jax.numpy.dstack takes lists": lambda: jnp.dstack([[1], [2]]).tolist() == [[[1, 2]]],
    "jax.numpy.column_stack takes lists": lambda: jnp.column_stack([[1], [2]]).shape == (1, 2),
    "jax.numpy.atleast_1d takes lists": lambda: jnp.atleast_1d([1, 2]).shape == (2,),
    "jax.numpy.atleast_2d takes lists": lambda: jnp.atleast_2d([1, 2]).shape == (1, 2),
    "jax.numpy.atleast_3d takes lists": lambda: jnp.atleast_3d([1, 2]).shape == (1, 2, 1),
    "jax.numpy.cross takes plane vectors": lambda: (
        jnp.cross(np.array([1, 2]), np.array([3, 4])) == -2
        and jnp.cross(np.array([1, 2]), np.array([3, 4, 5])).tolist() == [10, -5, -2]
    ),
    "jax.Array of one element converts to a number": lambda: (
        float(jnp.ones(1)) == int(jnp.ones((1, 1))) == 1
    ),
    "jax.ShapeDtypeStruct loads from its old pickles": loads_a_struct,
    "jax.ShapeDtypeStruct is mutable": reshapes_a_struct,
    "jax.jit takes objects with __jax_array__": lambda: jax.jit(lax.neg)(Wrapped())[0] == -1,
    "jax.numpy.zeros takes an array as a dtype": lambda: jnp.zeros(1, jnp.ones(1)) == 0,
    "jax.numpy.meshgrid gives a list": lambda: type(jnp.meshgrid(ONE, ONE)) is list,
    "jax.numpy.broadcast_arrays gives a list": lambda: type(jnp.broadcast_arrays(ONE, 1)) is list,
    "jax.numpy.cov reads one row as one variable": lambda: (
        jnp.cov(np.ones((1, 2)), rowvar=False).ndim == 0
    ),
    "jax.numpy.linalg.solve reads a matrix as a batch of vectors": lambda: (
        jnp.linalg.solve(np.stack([np.eye(2)] * 2), np.eye(2)).ndim == 2
    ),
    "jax.numpy.floor gives floats for integers": lambda: jnp.floor(np.arange(2)).dtype.kind == "f",
    "jax.numpy.sign of a complex number is real": lambda: jnp.sign(3 + 4j) == 1,
    "jax.numpy.unique gives a flat inverse": lambda: (
        jnp.unique(np.eye(2), return_inverse=True)[1].ndim == 1
    ),
    "jax.numpy.isscalar is false for arrays": lambda: not jnp.isscalar(jnp.ones(())),
    "jax.vmap draws from each rbg key": vmapped_rbg,
    "jax.sharding.PartitionSpec is a tuple": lambda: isinstance(
        jax.sharding.PartitionSpec(), tuple
    ),
    "jax.core.Tracer is hashable": lambda: jax.eval_shape(lambda x: len({x}), ONE) is not None,
    "jax.pmap's shards lack the mapped axis": lambda: (
        jax.pmap(lax.neg)(ONE).addressable_shards[0].data.ndim == 0
    ),
}


def holds(name):
    try:
        return bool(PROBES[name]())
    except (AttributeError, ImportError, KeyError, RuntimeError, TypeError, ValueError):
        return False
