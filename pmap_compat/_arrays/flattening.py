"""Merging the axes of nested maps into one, and splitting it again."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pmap_compat._arrays.layout import COPIES, ROWS, device_cache, row_sharding
from pmap_compat._arrays.leaves import Leaves, is_concrete
from pmap_compat._arrays.reshaping import Shape, reshape_onto


def flatten_axes(tree: Any, ndim: int = 2) -> Any:
    """Merge the first `ndim` axes of each leaf into one, in the order of the nested pmap's devices.

    An array that is spread over one device per merged row stays on those devices.
    """
    if operator.index(ndim) < 1:
        raise ValueError(f"flatten_axes: `ndim` must be at least 1, but is {ndim}.")
    leaves = Leaves(tree, "flatten_axes")
    for i, leaf in enumerate(leaves.originals):
        if np.ndim(leaf) < ndim:
            raise leaves.error(i, f"which has fewer than the {ndim} axes to merge. Lower `ndim`.")
    shapes = [(math.prod(x.shape[:ndim]), *x.shape[ndim:]) for x in leaves.data]
    return _reshape(leaves, shapes, 1)


def unflatten_axes(tree: Any, sizes: Sequence[int]) -> Any:
    """Split the leading axis of each leaf into `sizes`, of which one may be -1. No row moves."""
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
    """The groups that make a collective on the flattened map act along original axes only.

    `lax.psum(x, "flat", axis_index_groups=axis_index_groups((2, 4), 1))` is the inner `psum`.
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


def _reshape(leaves: Leaves, shapes: Sequence[Shape], mapped: int) -> Any:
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


def _devices_in_order(x: Any) -> tuple[Any, ...]:
    if not is_concrete(x):
        return ()
    indices = x.sharding.devices_indices_map(x.shape)
    return tuple(sorted(indices, key=lambda d: [getattr(p, "start", p) or 0 for p in indices[d]]))


@device_cache
def _grid_sharding(devices: tuple[Any, ...], sizes: Shape) -> NamedSharding:
    """One mesh axis for each mapped axis."""
    if len(sizes) == 1:
        return row_sharding(devices)
    names = (ROWS, COPIES, *(f"{COPIES}_{i}" for i in range(2, len(sizes))))
    return NamedSharding(Mesh(np.array(devices).reshape(sizes), names), PartitionSpec(*names))
