"""The two everyday shardings, with no mesh to write.

`REPLICATED` puts a whole copy on every device, and `FIRST_DIM` splits the leading axis over them.
Both are resolved on access, over all devices in pmap's order, on a mesh whose axis is `AXIS_NAME`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
from jax.sharding import Mesh, NamedSharding, Sharding

from pmap_compat._arrays import hosts
from pmap_compat._arrays.layout import DEFAULT_AXIS, default_mesh
from pmap_compat._arrays.leaves import Leaves
from pmap_compat._jax.types import PyTree

__all__ = ["AXIS_NAME", "FIRST_DIM", "REPLICATED", "device_put", "first_dim", "replicated"]

AXIS_NAME = DEFAULT_AXIS
REPLICATED: NamedSharding
FIRST_DIM: NamedSharding


def replicated(mesh: Mesh | None = None) -> NamedSharding:
    """The sharding that puts a whole copy on every device.

    Args:
      mesh: A mesh of your own; by default, one over all devices, which gives `REPLICATED`.

    Returns:
      A `NamedSharding` on that mesh.

    Example:
      >>> from pmap_compat import sharding
      >>> sharding.replicated().shard_shape((16, 5))
      (16, 5)
    """
    return hosts.sharded_along(default_mesh() if mesh is None else mesh, None)


def first_dim(mesh: Mesh | None = None) -> NamedSharding:
    """The sharding that splits the leading axis over all the axes of a mesh.

    Args:
      mesh: A mesh of your own; by default, one over all devices, which gives `FIRST_DIM`.

    Returns:
      A `NamedSharding` on that mesh.

    Example:
      >>> from pmap_compat import sharding
      >>> sharding.first_dim().shard_shape((16, 5))
      (2, 5)
    """
    return hosts.sharded_along(default_mesh() if mesh is None else mesh, 0)


def device_put(tree: PyTree, sharding: PyTree) -> PyTree:
    """Place a pytree, on one process or on several.

    Args:
      tree: This process's part of each value that is to be split, and the whole of the others.
      sharding: One sharding for all leaves, or a prefix tree of them.

    Returns:
      The pytree of global arrays.

    Raises:
      TypeError: If `sharding` holds something other than shardings.
      ValueError: If a leaf does not divide among this process's devices.

    Example:
      >>> import numpy as np
      >>> from pmap_compat import sharding
      >>> len(sharding.device_put(np.zeros(16), sharding.FIRST_DIM).devices())
      8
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


if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> NamedSharding:
        if name == "REPLICATED":
            return replicated()
        if name == "FIRST_DIM":
            return first_dim()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
