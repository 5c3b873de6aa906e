"""The two conversions, for callers that move before the function that they call."""

from __future__ import annotations

import jax
from jax.sharding import Mesh

from pmap_compat import sharding
from pmap_compat._roles.leading_axis import Layout, namer, sharding_of
from pmap_compat._roles.trees import PyTree, expand


def from_pmap_layout(
    tree: PyTree, roles: PyTree, *, mesh: Mesh | None = None, check: bool = True
) -> PyTree:
    """Turn values with pmap's leading axis into the global arrays of `jit` and `shard_map`.

    Args:
      tree: Arrays with one row for each local device.
      roles: A role, or a prefix tree of them. "replicated" drops the leading axis, "batch" merges
        it with the next, and "rows" keeps it. "static" and None leave a value as it is. A dict
        may name the fields of any container, with `...` for the rest.
      mesh: The mesh of the results; by default, one axis over the devices of the rows.
      check: Read each replicated value to confirm that this process's rows are equal.

    Returns:
      A tree of the same structure. With several processes, its arrays span them all.

    Raises:
      ValueError: `roles` does not fit `tree`, or a leaf does not fit its role.

    >>> import numpy as np, pmap_compat
    >>> tree = {"w": np.ones((8, 3)), "x": np.ones((8, 2, 3))}
    >>> moved = pmap_compat.from_pmap_layout(tree, {"w": "replicated", "x": "batch"})
    >>> moved["w"].shape, moved["x"].shape
    ((3,), (16, 3))
    """
    leaves, structure = jax.tree.flatten(tree)
    each = tuple(expand(roles, tree, "from_pmap_layout: roles"))
    name = namer(tree, "from_pmap_layout: tree")
    layout = Layout.for_rows(mesh, leaves, each)
    rows = layout.place_rows(leaves, each, name)
    if check:
        layout.check_replicas(leaves, each, name)
    return structure.unflatten(layout.from_rows(rows, each))


def to_pmap_layout(tree: PyTree, roles: PyTree, *, mesh: Mesh | None = None) -> PyTree:
    """Give global arrays pmap's leading axis. This undoes `from_pmap_layout`.

    Args:
      tree: Arrays as `jit` and `shard_map` take and return them.
      roles: As for `from_pmap_layout`.
      mesh: The devices of the rows; by default, the mesh of the arrays, or else all devices.

    Returns:
      A tree of the same structure, with one row for each of this process's devices.

    Raises:
      ValueError: `roles` does not fit `tree`, or a leaf does not fit its role.

    >>> import numpy as np, pmap_compat
    >>> w, x = pmap_compat.to_pmap_layout((np.ones(3), np.ones((16, 3))), ("replicated", "batch"))
    >>> w.shape, x.shape
    ((8, 3), (8, 2, 3))
    """
    leaves, structure = jax.tree.flatten(tree)
    each = tuple(expand(roles, tree, "to_pmap_layout: roles"))
    if mesh is None:
        meshes = (getattr(sharding_of(x), "mesh", None) for x in leaves)
        own = next((m for m in meshes if isinstance(m, Mesh) and len(m.shape) == 1), None)
        mesh = own or sharding.FIRST_DIM.mesh  # type: ignore[assignment]
    layout = Layout.on(mesh)
    return structure.unflatten(layout.to_rows(leaves, each, namer(tree, "to_pmap_layout: tree")))
