"""Broadcasting `in_axes` and `out_axes` over the trees that they are prefixes of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from pmap_compat._jax.types import PyTree
from pmap_compat._map.options import is_none


def broadcast(
    axes: PyTree, tree: PyTree, argument: str, name_of: Callable[[tuple[Any, ...]], str]
) -> list[int | None]:
    """One axis per leaf of `tree`; `name_of` words a path into it for the error."""
    leaves, structure = jax.tree_util.tree_flatten(axes, is_leaf=is_none)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError:
        path, axes_node, node = _first_mismatch(axes, tree, ())
        raise ValueError(
            f"pmap: `{argument}` must be a tree prefix of the values that it describes, but for "
            f"{name_of(path)} it has {_outline(axes_node)} where the value is {_outline(node)}. "
            "Give the same containers there, or a single int or None for everything inside."
        ) from None
    return [axis for axis, sub in zip(leaves, subtrees) for _ in jax.tree_util.tree_leaves(sub)]


def _one_level(node: PyTree) -> tuple[list[Any], Any]:
    return jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)


def _first_mismatch(axes: PyTree, tree: PyTree, path: tuple[Any, ...]) -> Any:
    if axes is None or type(axes) is int:
        return None
    (axes_children, axes_node), (children, node) = _one_level(axes), _one_level(tree)
    if axes_node != node:
        return path, axes, tree
    for (key, child_axes), (_, child) in zip(axes_children, children):
        if found := _first_mismatch(child_axes, child, path + key):
            return found
    return None


def _outline(node: PyTree) -> str:
    if hasattr(node, "shape"):
        return f"an array of shape {tuple(node.shape)}"
    if isinstance(node, dict):
        return f"a {type(node).__name__} with keys {list(node)}"
    if isinstance(node, (tuple, list)):
        return f"a {type(node).__name__} of length {len(node)}"
    return "None" if node is None else f"a {type(node).__name__}"
