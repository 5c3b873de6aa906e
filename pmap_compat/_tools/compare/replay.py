"""Give a call the inputs that it had in the baseline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pmap_compat import _events
from pmap_compat._tools.compare.capture import walk
from pmap_compat._tools.compare.model import Call, Node
from pmap_compat._tools.compare.relayout import as_live
from pmap_compat._tools.compare.values import elements
from pmap_compat._tools.trace.reading import is_key, shape_of, to_host


def replayed(args: Any, kwargs: Any, recorded: Call, note: Callable[[str], None]) -> Any:
    """`(args, kwargs)` with recorded values. A leaf that does not fit stays, and so is reported."""
    nodes = {node.path: node for node in recorded.inputs}

    def replay(tree: Any, root: str) -> Any:
        leaves = [(path, x) for path, x, is_leaf in walk(tree, root) if is_leaf]
        values = [_replacement(x, nodes.get(path), note) for path, x in leaves]
        is_same = all(new is old for new, (_, old) in zip(values, leaves))
        return tree if is_same else jax.tree.structure(tree).unflatten(values)

    with _events.muted(), jax.transfer_guard("allow"):
        return (
            tuple(replay(arg, f"args[{i}]") for i, arg in enumerate(args)),
            {name: replay(arg, f"kwargs[{name!r}]") for name, arg in kwargs.items()},
        )


def _replacement(leaf: Any, node: Node | None, note: Callable[[str], None]) -> Any:
    # Python numbers stay: they may be static, and nothing drifts into them unseen.
    if node is None or node.array is None or not isinstance(leaf, (jax.Array, np.ndarray)):
        return leaf
    if node.array.summary is not None:
        note("replay of the arrays that were summarized: record with a larger --max-elements")
        return leaf
    live = to_host(leaf, as_arguments=True)
    values = as_live(elements(node.array).reshape(node.array.shape), shape_of(leaf))
    if values is None or live is None or live[0] != node.kind:
        return leaf
    if isinstance(leaf, np.ndarray):
        return values.astype(leaf.dtype) if values.shape == leaf.shape else leaf
    if getattr(leaf, "weak_type", False):  # NumPy cannot carry that, and it decides other dtypes.
        return leaf
    if not is_key(leaf):
        return _like(leaf, values)
    words = _like(jax.numpy.asarray(jax.random.key_data(leaf)), values)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))


def _like(array: jax.Array, values: np.ndarray) -> jax.Array:
    values = values.astype(array.dtype)
    if values.shape != array.shape:  # this process's rows
        if array.is_fully_addressable or array.is_fully_replicated:
            return array
        return jax.make_array_from_process_local_data(array.sharding, values, array.shape)
    if not getattr(array, "committed", True) and len(array.devices()) == 1:
        return jax.device_put(values)
    return jax.make_array_from_callback(array.shape, array.sharding, values.__getitem__)
