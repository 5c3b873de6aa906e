"""What changed under names that JAX kept."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import ArrayLike

from pmap_compat._jax import older
from pmap_compat._older import Entry, Kind
from pmap_compat._patch.ledger import Ledger
from pmap_compat._patch.older import calls, parameters, pickles, samplers
from pmap_compat._patch.older.calls import Function
from pmap_compat._patch.serving import serve


def restore(entries: Iterable[Entry], ledger: Ledger) -> None:
    for entry in entries:
        if entry.kind is not Kind.BEHAVIOUR or entry.name.endswith(" is off"):
            continue
        subject = entry.name.partition(" ")[0]
        if subject in _PATCHES:
            _PATCHES[subject](ledger)
        else:
            wrapper = _from_lists if entry.name.endswith(" takes lists") else _WRAPPERS[subject]
            calls.wrap(ledger, subject, wrapper)


def _empty(stock: Function, /, *args: Any, **kwargs: Any) -> jax.Array:
    return jnp.zeros(*args, **kwargs)


def _empty_like(stock: Function, /, prototype: ArrayLike, *args: Any, **kwargs: Any) -> jax.Array:
    return jnp.zeros_like(prototype, *args, **kwargs)


def _from_lists(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    def converted(arrays: Iterable[Any]) -> list[Any]:
        return [jnp.asarray(x) if isinstance(x, (list, tuple)) else x for x in arrays]

    if stock.__name__.startswith("atleast"):
        return stock(*converted(args), **kwargs)
    if args and isinstance(args[0], (list, tuple)):
        return stock(converted(args[0]), *args[1:], **kwargs)
    return stock(*args, **kwargs)


def _cross(
    stock: Function,
    /,
    a: Any,
    b: Any,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> jax.Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    vectors = [jnp.moveaxis(a, axisa, -1), jnp.moveaxis(b, axisb, -1)]
    in_plane = [v.shape[-1] == 2 for v in vectors]
    in_space = [
        jnp.concatenate([v, jnp.zeros_like(v[..., :1])], -1) if is_flat else v
        for v, is_flat in zip(vectors, in_plane)
    ]
    return stock(*in_space)[..., 2] if all(in_plane) else stock(*in_space, axisc=axisc)


def _hypot(stock: Function, x1: ArrayLike, x2: ArrayLike, /) -> jax.Array:
    at_origin = jnp.equal(x1, 0) & jnp.equal(x2, 0)
    length = stock(jnp.where(at_origin, jnp.ones_like(x1), x1), x2)
    return jnp.where(at_origin, (jnp.abs(x1) + jnp.abs(x2)) / 2, length).astype(length.dtype)


def _make_mesh(stock: Function, /, *args: Any, **kwargs: Any) -> jax.sharding.Mesh:
    mesh = stock(*args, **kwargs)
    is_chosen = (args[2] if len(args) > 2 else kwargs.get("axis_types")) is not None
    return mesh if is_chosen else jax.sharding.Mesh(mesh.devices, mesh.axis_names)


def _trace_to_jaxpr(stock: Function, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    jaxpr, avals, constants = stock(*args, **kwargs)
    return core.ClosedJaxpr(jaxpr, constants), avals, constants


def _pure_callback(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs | {"vmap_method": kwargs.get("vmap_method") or "sequential"})


def _tree_map(stock: Function, /, f: Function, tree: Any, *rest: Any, **kwargs: Any) -> Any:
    try:
        return stock(f, tree, *rest, **kwargs)
    except ValueError:
        is_leaf = kwargs.get("is_leaf") or (lambda x: False)
        if _is_prefix(tree, rest, is_leaf):  # The error came from `f`.
            raise

    def skip_none(x: Any, *others: Any) -> Any:
        return None if x is None and not is_leaf(x) else f(x, *others)

    return stock(skip_none, tree, *rest, is_leaf=lambda x: x is None or is_leaf(x))


def _is_prefix(tree: Any, others: Iterable[Any], is_leaf: Callable[[Any], bool]) -> bool:
    structure = jax.tree_util.tree_structure(tree, is_leaf)
    try:
        for other in others:
            structure.flatten_up_to(other)
    except ValueError:
        return False
    return True


def _restore_tree_map(ledger: Ledger) -> None:
    for name in ("jax.tree_util.tree_map", "jax.tree.map"):
        calls.wrap(ledger, name, _tree_map)


class _Costs(list):
    """The old list of one dict, which also answers as today's dict does."""

    def __getitem__(self, key: Any) -> Any:
        return self[0][key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return key in self[0] if isinstance(key, str) else super().__contains__(key)

    def __getattr__(self, name: str) -> Any:
        if name not in ("get", "items", "keys", "values"):
            raise AttributeError(f"'list' object has no attribute {name!r}")
        return getattr(self[0], name)


def _restore_cost_list(ledger: Ledger) -> None:
    stock = jax.stages.Compiled.cost_analysis

    @functools.wraps(stock)
    def cost_analysis(*args: Any, **kwargs: Any) -> Any:
        costs = stock(*args, **kwargs)
        return _Costs([costs]) if isinstance(costs, dict) else costs

    ledger.set(jax.stages.Compiled, "cost_analysis", cost_analysis)


def _restore_layout(ledger: Ledger) -> None:
    """`Layout` went to the class that was `DeviceLocalLayout`, so the name has to serve as both."""
    module = importlib.import_module("jax.experimental.layout")
    local, pair = module.Layout, module.Format

    class Either(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if "device_local_layout" in kwargs:
                args = (kwargs.pop("device_local_layout"), *args)
            is_pair = "major_to_minor" not in kwargs and not (
                args and isinstance(args[0], Iterable)
            )
            return (pair if is_pair else local)(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (local, pair))

        def __getattr__(cls, name: str) -> Any:
            return getattr(local, name)

    ledger.set(module, "Layout", Either("Layout", (), {"__module__": module.__name__}))
    serve(ledger, module.__name__, {"DeviceLocalLayout": lambda: local}, replace=True)


def _unmapped_aval(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and isinstance(args[3], jax.core.AbstractValue):
        args = (args[0], *args[2:])
    return older.unexported("jax.core.unmapped_aval")(*args, **kwargs)


class _Frame(int):
    """An axis's size, which also has the attributes of the old frame."""

    name: Any
    size = property(int)


def _axis_frame(axis_name: Any) -> _Frame:
    frame = _Frame(jax.lax.psum(1, axis_name))
    frame.name = axis_name
    return frame


def _restore_conversions(ledger: Ledger) -> None:
    def converter(stock: Function) -> Function:
        return lambda x: stock(x.reshape(()) if x.ndim and x.size == 1 else x)

    cls = older.array_class()
    for name in ("__float__", "__int__", "__complex__"):
        ledger.set(cls, name, converter(getattr(cls, name)))


def _in_core(name: str, function: Function) -> Callable[[Ledger], None]:
    return lambda ledger: serve(ledger, "jax.core", {name: lambda: function}, replace=True)


_WRAPPERS: dict[str, Function] = {
    "jax.interpreters.partial_eval.trace_to_jaxpr_dynamic": _trace_to_jaxpr,
    "jax.make_mesh": _make_mesh,
    "jax.numpy.cross": _cross,
    "jax.numpy.empty": _empty,
    "jax.numpy.empty_like": _empty_like,
    "jax.numpy.hypot": _hypot,
    "jax.pure_callback": _pure_callback,
    "jax.random.poisson": samplers.poisson,
    "jax.random.randint": samplers.randint,
}
_PATCHES: dict[str, Callable[[Ledger], None]] = {
    "jax.Array": _restore_conversions,
    "jax.Array.device": lambda ledger: ledger.set(jax.Device, "__call__", lambda device: device),
    "jax.ShapeDtypeStruct": lambda ledger: ledger.set(
        jax.ShapeDtypeStruct, "__setstate__", pickles.set_struct_state
    ),
    "jax.core.axis_frame": _in_core("axis_frame", _axis_frame),
    "jax.core.unmapped_aval": _in_core("unmapped_aval", _unmapped_aval),
    "jax.experimental.layout.Layout": _restore_layout,
    "jax.extend.core.Primitive": parameters.restore,
    "jax.stages.Compiled.cost_analysis": _restore_cost_list,
    "jax.tree_util.tree_map": _restore_tree_map,
}
