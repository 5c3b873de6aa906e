"""Functions whose arguments or results had another form. Each wrapper takes today's first."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pmap_compat._arrays.leaves import is_key
from pmap_compat._patch.ledger import Ledger
from pmap_compat._patch.older.signatures import Function, argument
from pmap_compat._patch.serving import serve


def first_from_a_list(stock: Function, /, *args: Any, **kwargs: Any) -> jax.Array:
    return stock(*_arrays(args[:1]), *args[1:], **kwargs)


def stack_lists(stock: Function, /, tup: Any, *args: Any, **kwargs: Any) -> jax.Array:
    return stock(_arrays(tup) if _is_list(tup) else tup, *args, **kwargs)


def each_from_a_list(stock: Function, /, *args: Any) -> Any:
    return stock(*_arrays(args))


def _arrays(values: Iterable[Any]) -> list[Any]:
    return [jnp.asarray(x) if _is_list(x) else x for x in values]


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple))


def as_list(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    return list(result) if isinstance(result, tuple) else result


def without_kind(stock: Function, /, *args: Any, kind: Any = None, **kwargs: Any) -> jax.Array:
    return stock(*args[:2], **kwargs)  # `kind`, also the third by position, never mattered.


def cross(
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
    a, b = _arrays([a, b])
    vectors = [jnp.moveaxis(a, axisa, -1), jnp.moveaxis(b, axisb, -1)]
    in_plane = [v.shape[-1] == 2 for v in vectors]
    in_space = [
        jnp.concatenate([v, jnp.zeros_like(v[..., :1])], -1) if is_flat else v
        for v, is_flat in zip(vectors, in_plane)
    ]
    return stock(*in_space)[..., 2] if all(in_plane) else stock(*in_space, axisc=axisc)


def solve(stock: Function, /, a: Any, b: Any, *args: Any, **kwargs: Any) -> jax.Array:
    if np.ndim(b) > 1 and np.ndim(a) == np.ndim(b) + 1:
        return stock(a, jnp.expand_dims(b, -1), *args, **kwargs)[..., 0]
    return stock(a, b, *args, **kwargs)


def qr(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    factors = stock(*args, **kwargs)
    return factors[0] if len(factors) == 1 else factors


def toeplitz(stock: Function, /, c: Any, r: Any = None) -> jax.Array:
    return stock(jnp.ravel(c), None if r is None else jnp.ravel(r))


def dctn(stock: Function, /, x: Any, *args: Any, **kwargs: Any) -> jax.Array:
    lengths = argument(args, kwargs, 1, "s")
    if lengths is None or argument(args, kwargs, 2, "axes") is not None:
        return stock(x, *args, **kwargs)
    whole = (*lengths, *np.shape(x)[len(lengths) :])
    if len(args) > 1:
        return stock(x, args[0], whole, *args[2:], **kwargs)
    return stock(x, *args, **kwargs | {"s": whole})


def rankdata(stock: Function, /, a: Any, method: str = "average", **kwargs: Any) -> jax.Array:
    ranks = stock(a, method, **kwargs)
    return ranks if method == "average" else ranks.astype(int)


def unique(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    results = stock(*args, **kwargs)
    if not argument(args, kwargs, 2, "return_inverse"):
        return results
    place = 2 if argument(args, kwargs, 1, "return_index") else 1
    return (*results[:place], results[place].ravel(), *results[place + 1 :])


def isscalar(stock: Function, /, element: Any) -> bool:
    is_weak = getattr(getattr(element, "aval", None), "weak_type", False)
    return np.isscalar(element) or (is_weak and stock(element))


def make_mesh(stock: Function, /, *args: Any, **kwargs: Any) -> jax.sharding.Mesh:
    mesh = stock(*args, **kwargs)
    is_chosen = argument(args, kwargs, 2, "axis_types") is not None
    return mesh if is_chosen else jax.sharding.Mesh(mesh.devices, mesh.axis_names)


def with_dtype(stock: Function, array: Any, /, **kwargs: Any) -> dict[str, Any]:
    dtype = np.dtype(array.dtype)
    return stock(array, **kwargs) | {"dtype": dtype.name if dtype == jnp.bfloat16 else dtype.str}


def sequential(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs | {"vmap_method": kwargs.get("vmap_method") or "sequential"})


@dataclasses.dataclass(frozen=True)
class _OnNumpy:
    """Equal for equal callbacks, so that JAX's caches still recognise a repeated call."""

    callback: Function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree_util.tree_map(_on_host, (args, kwargs))
        return self.callback(*args, **kwargs)


def _on_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, jax.Array) and not is_key(value) else value


def with_numpy_arguments(stock: Function, /, callback: Function, *args: Any, **kwargs: Any) -> Any:
    return stock(_OnNumpy(callback), *args, **kwargs)


def tree_map(stock: Function, /, f: Function, tree: Any, *rest: Any, **kwargs: Any) -> Any:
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


def restore_cost_list(ledger: Ledger) -> None:
    stock = jax.stages.Compiled.cost_analysis

    @functools.wraps(stock)
    def cost_analysis(*args: Any, **kwargs: Any) -> Any:
        costs = stock(*args, **kwargs)
        return _Costs([costs]) if isinstance(costs, dict) else costs

    ledger.set(jax.stages.Compiled, "cost_analysis", cost_analysis)


def restore_layout(ledger: Ledger) -> None:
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
