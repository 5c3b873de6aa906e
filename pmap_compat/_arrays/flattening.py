"""Merging the axes of nested maps into one, and splitting it again."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pmap_compat._arrays.layout import (
    COPIES,
    ROWS,
    device_cache,
    real_sharding,
    row_sharding,
    seen_sharding,
)
from pmap_compat._arrays.leaves import Leaves, is_concrete
from pmap_compat._arrays.reshaping import Shape, reshape_onto
from pmap_compat._jax import guards
from pmap_compat._jax.types import Device, PyTree, Value


def flatten_axes(tree: PyTree, ndim: int = 2) -> PyTree:
    """Merge the leading axes of nested maps into one, in the order of the nest's devices.

    Args:
      tree: A pytree of arrays.
      ndim: How many leading axes to merge.

    Returns:
      The reshaped pytree. An array that has a device for each merged row stays on those devices.

    Raises:
      ValueError: If `ndim` is below 1, or above the rank of a leaf.

    Example:
      >>> import numpy as np, pmap_compat
      >>> pmap_compat.flatten_axes(np.zeros((2, 4, 5))).shape
      (8, 5)
    """
    if operator.index(ndim) < 1:
        raise ValueError(f"flatten_axes: `ndim` must be at least 1, but is {ndim}.")
    leaves = Leaves(tree, "flatten_axes")
    for i, leaf in enumerate(leaves.originals):
        if np.ndim(leaf) < ndim:
            raise leaves.error(i, f"which has fewer than the {ndim} axes to merge. Lower `ndim`.")
    shapes = [(math.prod(x.shape[:ndim]), *x.shape[ndim:]) for x in leaves.data]
    return _reshape(leaves, shapes, 1)


def unflatten_axes(tree: PyTree, sizes: Sequence[int]) -> PyTree:
    """Undo `flatten_axes`, by splitting the leading axis.

    Args:
      tree: A pytree of arrays.
      sizes: The sizes of the new axes. One may be -1, for whatever is left.

    Returns:
      The reshaped pytree. No data moves between devices.

    Raises:
      ValueError: If the product of `sizes` is not the size of a leaf's leading axis.

    Example:
      >>> import numpy as np, pmap_compat
      >>> pmap_compat.unflatten_axes(np.zeros((8, 5)), (2, -1)).shape
      (2, 4, 5)
    """
    wanted = _sizes(sizes, "unflatten_axes", may_infer=True)
    leaves = Leaves(tree, "unflatten_axes")
    known = math.prod(size for size in wanted if size != -1)
    shapes = []
    for i, x in enumerate(leaves.data):
        leaves.axis(i, 0)
        leading = [x.shape[0] // known if size == -1 else size for size in wanted]
        if math.prod(leading) != x.shape[0]:
            raise leaves.error(
                i,
                f"whose {x.shape[0]} rows cannot be split into {wanted}. Their product must match.",
            )
        shapes.append((*leading, *x.shape[1:]))
    return _reshape(leaves, shapes, len(wanted))


def axis_index_groups(sizes: Sequence[int], axis: int | Sequence[int]) -> list[list[int]]:
    """The groups that make a collective on a flattened map act along some of the original axes.

    Args:
      sizes: The sizes of the original axes, outermost first.
      axis: The position in `sizes` of the axis to act along, or several positions.

    Returns:
      A value for the `axis_index_groups` argument of `jax.lax.psum` and its relatives.

    Raises:
      ValueError: If a size is not positive, or a position is out of range or repeated.

    Example:
      >>> import pmap_compat
      >>> pmap_compat.axis_index_groups((2, 3), 1)
      [[0, 1, 2], [3, 4, 5]]
    """
    shape = _sizes(sizes, "axis_index_groups", may_infer=False)
    listed = list(map(operator.index, axis if isinstance(axis, Iterable) else [axis]))
    axes = [a % len(shape) for a in listed if -len(shape) <= a < len(shape)]
    if not listed or len(set(axes)) != len(listed):
        raise ValueError(
            f"axis_index_groups: `axis` must be one or more distinct positions in sizes={shape}, "
            f"but is {axis!r}."
        )
    rows = np.arange(math.prod(shape)).reshape(shape)
    inner_last = np.moveaxis(rows, axes, range(-len(axes), 0))
    return inner_last.reshape(-1, math.prod(shape[a] for a in axes)).tolist()


def _sizes(sizes: Sequence[int], caller: str, may_infer: bool) -> tuple[int, ...]:
    listed = tuple(map(operator.index, sizes)) if isinstance(sizes, Iterable) else ()
    invalid = [size for size in listed if size < 1]
    if not listed or (invalid and not (may_infer and invalid == [-1])):
        raise ValueError(
            f"{caller}: `sizes` must be positive ints, such as (2, 4), but is {sizes!r}."
        )
    return listed


@guards.explicitly
def _reshape(leaves: Leaves, shapes: Sequence[Shape], mapped: int) -> PyTree:
    results, spread = list(leaves.data), {}
    for i, (x, shape) in enumerate(zip(leaves.data, shapes)):
        leaves.require_local(i)
        devices = _devices_in_order(x)
        if len(devices) > 1 and len(devices) == math.prod(shape[:mapped]):
            spread[i] = _grid_sharding(devices, shape[:mapped])
        else:
            results[i] = x.reshape(shape)
    arrays = [leaves.data[i] for i in spread]
    placed = reshape_onto(arrays, [shapes[i] for i in spread], list(spread.values()))
    for i, array in zip(spread, placed):
        results[i] = array
    return leaves.rebuild(results)


def _devices_in_order(x: Value) -> tuple[Device, ...]:
    if not is_concrete(x):
        return ()
    indices = seen_sharding(x.sharding, x.shape).devices_indices_map(x.shape)
    return tuple(sorted(indices, key=lambda d: [getattr(p, "start", p) or 0 for p in indices[d]]))


@device_cache
def _grid_sharding(devices: tuple[Device, ...], sizes: Shape) -> NamedSharding:
    """One mesh axis for each mapped axis."""
    if len(sizes) == 1:
        return row_sharding(devices)
    names = (ROWS, COPIES, *(f"{COPIES}_{i}" for i in range(2, len(sizes))))
    mesh = Mesh(np.array(devices).reshape(sizes), names)
    return real_sharding(NamedSharding(mesh, PartitionSpec(*names)))
