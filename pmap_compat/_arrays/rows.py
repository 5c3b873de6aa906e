"""Reading one row of an array from the device that holds it, with no collective."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from pmap_compat._arrays.layout import device_cache, is_row_sharding
from pmap_compat._arrays.leaves import Leaves, is_traced
from pmap_compat._arrays.transfer import apply_in_batches, blocks, plain_aval
from pmap_compat._jax import buffers, dispatch, tracing


def unreplicate(tree: Any, *, axis: int = 0, check: bool = False) -> Any:
    """Take the first row of each leaf, as an uncommitted array on the device that holds it.

    Of a global array, that is the first row that this process holds. With `check`, raise a
    ValueError that names each leaf whose rows differ; NaNs in the same places count as equal.
    """
    leaves = Leaves(tree, "unreplicate")
    if check:
        _check_replicas(leaves, axis)
    results, shards, axes, positions = list(leaves.data), [], [], []
    for i, x in enumerate(leaves.data):
        along = leaves.axis(i, axis)
        if type(x) is buffers.ArrayImpl and (
            read := _first_shard_reader(x.sharding, x.aval, along)
        ):
            shards.append(read(x))
            axes.append(along)
            positions.append(i)
        elif x.shape[along] == 0:
            raise leaves.error(i, f"which has no rows along axis {axis}.")
        elif is_traced(x):
            results[i] = lax.index_in_dim(x, 0, along, keepdims=False)
        else:
            results[i] = _from_host(np.take(local_part(leaves, i, along), 0, along))
    for i, row in zip(positions, apply_in_batches(_first_rows, shards, axes)):
        results[i] = row
    return leaves.rebuild(results)


@dispatch.uncommitted_results
@functools.partial(jax.jit, static_argnums=1)
def _first_rows(arrays: list[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    return [lax.index_in_dim(x, 0, axis, keepdims=False) for x, axis in zip(arrays, axes)]


@device_cache
def _first_shard_reader(sharding: Any, aval: Any, axis: int) -> Callable[[Any], jax.Array] | None:
    """How to get the shard that starts with the first row, if one holds that row whole."""
    position, extent = blocks(sharding, aval.shape)[0]
    sizes = enumerate(zip(extent, aval.shape))
    if not extent[axis] or any(len(part) < size for i, (part, size) in sizes if i != axis):
        return None
    return shard_reader(sharding, aval, position)


@device_cache
def shard_reader(sharding: Any, aval: Any, position: int) -> Callable[[Any], jax.Array]:
    if position or not is_row_sharding(sharding) or sharding.num_devices == 1 or aval.size == 0:
        return lambda x: buffers.shard_at(x, position)
    shard_aval = plain_aval(sharding.shard_shape(aval.shape), aval.dtype, aval.weak_type)
    replicated = sharding.update(spec=PartitionSpec())
    return lambda x: buffers.first_shard(x, shard_aval, replicated)


def _from_host(row: Any) -> Any:
    """On a device, unless that would lose bits, as it does of float64 while x64 is off."""
    row = np.array(row)
    if row.dtype.kind in "OSU" or row.dtype == jax.dtypes.float0:
        return row
    if jax.dtypes.canonicalize_dtype(row.dtype) != row.dtype:
        return row
    with tracing.eagerly():
        return jax.device_put(row)


def local_part(leaves: Leaves, index: int, axis: int) -> np.ndarray:
    """On the host, the rows that this process holds."""
    x = leaves.data[index]
    if not isinstance(x, jax.Array) or x.is_fully_addressable:
        return np.asarray(x)
    found = blocks(x.sharding, x.shape)
    rows = sorted({row for block in found for row in block.extent[axis]})
    local = np.empty((*x.shape[:axis], len(rows), *x.shape[axis + 1 :]), x.dtype)
    if sum(np.prod([len(part) for part in block.extent]) for block in found) < local.size:
        raise leaves.error(
            index,
            f"whose rows along axis {axis} are each split over several processes. Reshard it with "
            "jax.jit(..., out_shardings=pmap_compat.sharding.FIRST_DIM) first.",
        )
    for position, extent in found:
        where = [np.searchsorted(rows, p) if i == axis else p for i, p in enumerate(extent)]
        local[np.ix_(*where)] = np.asarray(buffers.shard_at(x, position))
    return local


def _check_replicas(leaves: Leaves, mapped: int) -> None:
    differences = []
    for i in range(len(leaves.data)):
        axis = leaves.axis(i, mapped)
        if is_traced(leaves.data[i]):
            raise leaves.error(i, "a traced value, which check=True cannot compare. Check outside.")
        rows = np.moveaxis(local_part(leaves, i, axis), axis, 0)
        other = next((r for r in range(1, len(rows)) if not _same(rows[0], rows[r])), None)
        if other is not None:
            differences.append(f"{leaves.name(i)} (rows 0 and {other})")
    if differences:
        raise ValueError(
            f"unreplicate: the replicas differ in {', '.join(differences)}. Average them inside "
            "the pmap with jax.lax.pmean, or pass check=False to take the first."
        )


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype == jax.dtypes.float0:
        return True
    if jnp.issubdtype(a.dtype, jnp.complexfloating):
        return _same(a.real, b.real) and _same(a.imag, b.imag)
    return bool(np.all((a == b) | ((a != a) & (b != b))))
