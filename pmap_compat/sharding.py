"""The two everyday shardings, with no mesh to write.

`REPLICATED` puts a whole copy on every device, and `FIRST_DIM` splits the leading axis over them.
Both are resolved on access, over all devices in pmap's order, on a mesh whose axis is `AXIS_NAME`.
"""

from __future__ import annotations

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, Sharding

from pmap_compat._arrays import hosts
from pmap_compat._arrays.layout import DEFAULT_AXIS, default_mesh
from pmap_compat._arrays.leaves import Leaves

__all__ = ["AXIS_NAME", "FIRST_DIM", "REPLICATED", "device_put", "first_dim", "replicated"]

AXIS_NAME = DEFAULT_AXIS
REPLICATED: NamedSharding
FIRST_DIM: NamedSharding


def replicated(mesh: Mesh | None = None) -> NamedSharding:
    """`REPLICATED`, on a mesh of your own."""
    return hosts.sharded_along(default_mesh() if mesh is None else mesh, None)


def first_dim(mesh: Mesh | None = None) -> NamedSharding:
    """`FIRST_DIM`, on a mesh of your own: the leading axis is split over all of its axes."""
    return hosts.sharded_along(default_mesh() if mesh is None else mesh, 0)


def device_put(tree: Any, sharding: Any) -> Any:
    """Place a pytree under one sharding, or under a prefix tree of them.

    With several processes, each passes its own part of a sharded value and the whole of a
    replicated one, and gets the global array.
    """
    shardings, structure = jax.tree_util.tree_flatten(sharding, is_leaf=lambda s: s is None)
    if not all(isinstance(s, Sharding) for s in shardings):
        raise TypeError(
            "sharding.device_put: `sharding` must be a jax.sharding.Sharding, such as "
            f"sharding.FIRST_DIM, or a pytree of them, but is {sharding!r}."
        )
    subtrees = zip(shardings, structure.flatten_up_to(tree))
    per_leaf = [s for s, subtree in subtrees for _ in jax.tree_util.tree_leaves(subtree)]
    return hosts.join(Leaves(tree, "sharding.device_put"), per_leaf)


def __getattr__(name: str) -> NamedSharding:
    if name == "REPLICATED":
        return replicated()
    if name == "FIRST_DIM":
        return first_dim()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
