"""Removed functions, classes and constants, rebuilt from what JAX has today."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import mlir, partial_eval
from jax.typing import ArrayLike

from pmap_compat._arrays.leaves import is_output
from pmap_compat._jax import old_homes
from pmap_compat._map.function import PmapFunction
from pmap_compat._patch.older import host_callback, pickles, trace_levels
from pmap_compat._patch.older.positional import PositionalSharding
from pmap_compat._patch.serving import Supplier
from pmap_compat._patch.shardings import PmapSharding

PMAP_LIB = SimpleNamespace(PmapFunction=PmapFunction, PmapSharding=PmapSharding)


def _setup_tpu(tpu_driver_version: str | None = None) -> None:
    raise RuntimeError(
        "jax.tools.colab_tpu.setup_tpu connected to a kind of Colab TPU that no longer exists. "
        "Delete the call: JAX finds a machine's TPUs by itself."
    )


COLAB_TPU = SimpleNamespace(setup_tpu=_setup_tpu)


def _unused_primitive(name: str) -> core.Primitive:
    """Libraries import these to register rules. No jaxpr holds one, so those rules never run."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    return primitive


class _ForTypeTests(type):
    """A class that libraries name in annotations and `isinstance`, and never construct."""

    recognises: Callable[[Any], bool]

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.recognises(instance)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"JAX has removed {cls.__name__}. pmap_compat restores it for annotations and "
            "isinstance(), but cannot construct one."
        )


def _class(name: str, recognises: Callable[[Any], bool] = lambda value: False) -> type:
    return _ForTypeTests(name, (), {"recognises": staticmethod(recognises)})


def _device_class(platform: str) -> type:
    name = f"{platform.title()}Device"
    return _class(name, lambda value: isinstance(value, jax.Device) and value.platform == platform)


class NamedShape(tuple):
    """A shape. Only `xmap` gave one named axes."""

    named: Mapping[Any, int] = {}
    positional = property(tuple)
    rank = positional_rank = property(len)
    total = property(math.prod)

    def __new__(cls, *sizes: int) -> NamedShape:
        return super().__new__(cls, sizes)


def as_named_shape(shape: int | Sequence[int]) -> NamedShape:
    return NamedShape(shape) if isinstance(shape, int) else NamedShape(*shape)


def register_keypaths(cls: type, handler: Callable[..., Any]) -> None:
    """The paths served JAX's error messages alone, which now number a node's children."""


def lower_fun(fun: Callable[..., Any], *, multiple_results: bool, **builder_options: Any) -> Any:
    return _Lowering(mlir.lower_fun(fun, multiple_results))


class _Lowering(NamedTuple):
    rule: Any


def register_translation(prim: core.Primitive, rule: Any, *, platform: str | None = None) -> None:
    """A rule for XLA's old builder cannot run. JAX says so if the primitive has no other."""
    if isinstance(rule, _Lowering):
        mlir.register_lowering(prim, rule.rule, platform=platform)


def is_opaque_dtype(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.extended)


def axis_frame(axis_name: Any) -> int:
    return jax.lax.axis_size(axis_name)


def raise_to_shaped(aval: Any, weak_type: bool | None = None) -> Any:
    return aval if weak_type is None else aval.update(weak_type=weak_type)


def lattice_join(x: Any, y: Any) -> Any:
    if not old_homes.unexported("jax.core.typematch")(x, y):
        raise TypeError(f"lattice_join: the types {x} and {y} do not match.")
    return x


def disable_x64() -> Any:
    return jax.enable_x64(False)


@contextlib.contextmanager
def use_mesh(mesh: jax.sharding.Mesh) -> Iterator[None]:
    with jax.set_mesh(mesh):
        yield


@contextlib.contextmanager
def spmd_mode(mode: str) -> Iterator[None]:
    yield


def pvary(x: Any, axis_name: Any) -> Any:
    return jax.lax.pcast(x, axis_name, to="varying")


def in1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, invert: bool = False) -> Any:
    return jnp.isin(ar1, ar2, assume_unique, invert).ravel()


def issubsctype(arg1: Any, arg2: Any) -> bool:
    return jnp.issubdtype(
        *(a if isinstance(a, type) else getattr(a, "dtype", a) for a in (arg1, arg2))
    )


def shuffle(key: jax.Array, x: ArrayLike, axis: int = 0) -> jax.Array:
    return jax.random.permutation(key, x, axis, independent=True)


def sph_harm(m: Any, n: Any, theta: Any, phi: Any, n_max: int | None = None) -> jax.Array:
    special = importlib.import_module("jax.scipy.special")
    return special.sph_harm_y(n, m, phi, theta, n_max=n_max)


def _indexed(method: str) -> Callable[..., jax.Array]:
    def update(
        x: ArrayLike,
        idx: Any,
        y: ArrayLike,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> jax.Array:
        apply = getattr(jnp.asarray(x).at[idx], method)
        return apply(y, indices_are_sorted=indices_are_sorted, unique_indices=unique_indices)

    return update


def as_hashable_function(closure: Any) -> Callable[..., Any]:
    return functools.partial(old_homes.unexported("jax.util.HashableFunction"), closure=closure)


def split_dict(dct: Mapping[Any, Any], names: Sequence[Any]) -> list[Any]:
    if unread := dct.keys() - set(names):
        raise AssertionError(f"split_dict: the keys {unread} are not among the names.")
    return [dct[name] for name in names]


_WITHOUT_INSTANCES = "ConcreteArray", "DShapedArray", "GlobalDeviceArray", "MapTracer"
_BY_LAST_NAME: dict[str, Any] = {
    "NINF": -np.inf,
    "NZERO": -0.0,
    "PZERO": 0.0,
    "PmapFunction": PmapFunction,
    "PmapSharding": PmapSharding,
    "PositionalSharding": PositionalSharding,
    "DimSize": int,
    "Shape": Sequence[int],
    "ShardedDeviceArray": _class("ShardedDeviceArray", is_output),
    **{name: _class(name) for name in _WITHOUT_INSTANCES},
    **{f"{kind.title()}Device": _device_class(kind) for kind in ("cpu", "gpu", "tpu")},
    "multi_host_supported_collectives": set(),
    "thread_local_state": trace_levels.thread_local_state,
    "build_tree": lambda treedef, xs: treedef.from_iterable_tree(xs),
    "custom_jvp_call_jaxpr_p": _unused_primitive("custom_jvp_call_jaxpr"),
    "index_add": _indexed("add"),
    "index_max": _indexed("max"),
    "index_min": _indexed("min"),
    "index_mul": _indexed("multiply"),
    "index_update": _indexed("set"),
    "msort": lambda a: jnp.sort(a, axis=0),
    "not_mapped": None,
    "pmap_lib": PMAP_LIB,
    "rbg_key": functools.partial(jax.random.PRNGKey, impl="rbg"),
    "threefry2x32_key": functools.partial(jax.random.PRNGKey, impl="threefry2x32"),
    "tie_in": lambda x, y: y,
    "unsafe_rbg_key": functools.partial(jax.random.PRNGKey, impl="unsafe_rbg"),
    "xla_call_p": _unused_primitive("xla_call"),
    "xla_pmap_p": _unused_primitive("xla_pmap"),
    "zeros_like_array": lambda x: jax.lax.full_like(x, 0),
    **{
        function.__name__: function
        for function in (
            *(
                as_hashable_function,
                axis_frame,
                disable_x64,
                in1d,
                issubsctype,
                lattice_join,
                pvary,
            ),
            *(NamedShape, as_named_shape, is_opaque_dtype, lower_fun, register_keypaths),
            *(register_translation, trace_levels.cur_sublevel, trace_levels.Sublevel),
            *(raise_to_shaped, shuffle, sph_harm, split_dict, spmd_mode, use_mesh),
            *(host_callback.barrier_wait, host_callback.call, host_callback.id_print),
            *(host_callback.id_tap, pickles.unpickle_pspec),
        )
    },
}
# Names for objects that JAX still has. Not every release has each, so they are looked up late.
_LOOKED_UP: dict[str, Supplier] = {
    "ClosedJaxpr": lambda: core.ClosedJaxpr,
    "MutableArray": lambda: jax.Ref,
    "get_aval": lambda: jax.typeof,
    "mutable_array": lambda: jax.new_ref,
    "pjit_p": lambda: primitives.jit_p,
    "AttributeKeyPathEntry": lambda: jax.tree_util.GetAttrKey,
    "GetitemKeyPathEntry": lambda: jax.tree_util.DictKey,
    "MainTrace": lambda: jax.core.Trace,
    "_ScalarMeta": lambda: type(jnp.float32),
    "isin": lambda: jnp.isin,
    "trace_to_jaxpr": lambda: partial_eval.trace_to_jaxpr_nounits,
    "xb": lambda: importlib.import_module("jax.lib.xla_bridge"),
    "xc": lambda: importlib.import_module("jax.lib.xla_client"),
    "xe": lambda: importlib.import_module("jax.lib.xla_extension"),
}


def supplier(name: str) -> Supplier:
    last = name.rpartition(".")[2]
    if last in _LOOKED_UP:
        return _LOOKED_UP[last]
    value = _BY_LAST_NAME[last]
    return lambda: value
