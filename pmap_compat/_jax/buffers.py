"""Array construction without the checks and copies of the public functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pmap_compat._jax import find

ArrayImpl = find("array:ArrayImpl")
_batched_put = find("lib:xla_client.batched_device_put")
_shard_args = find("interpreters.pxla:shard_args")
_reuse_input = find("lib:xla_client.ArrayCopySemantics.REUSE_INPUT")
_relabel = find("array:ArrayImpl._rewrap_with_aval_and_sharding")
_shards = find("array:ArrayImpl._arrays")


def shard_at(array: jax.Array, position: int) -> jax.Array:
    """One addressable shard. The public way builds an index for each of them."""
    if _shards is None:
        return array.addressable_shards[position].data
    return array._arrays[position]  # type: ignore[attr-defined]


def uncommitted(array: jax.Array) -> jax.Array:
    """A single-device array's buffer, free to move to wherever it is next used."""
    if ArrayImpl is None:
        return jax.device_put(np.asarray(array))
    aval = array.aval  # type: ignore[attr-defined]
    return ArrayImpl(aval, array.sharding, [array], committed=False, _skip_checks=True)


def assemble(aval: Any, sharding: Any, shards: Sequence[Any], devices: Sequence[Any]) -> jax.Array:
    """An array from one NumPy or single-device shard per addressable device, in one transfer."""
    if _batched_put is None:
        placed = jax.device_put(list(shards), list(devices))
        return jax.make_array_from_single_device_arrays(aval.shape, sharding, placed)
    return _batched_put(aval, sharding, shards, devices, True)


def assemble_in_place(
    aval: Any, sharding: Any, shards: Sequence[Any], devices: Sequence[Any]
) -> jax.Array:
    """Like `assemble`, sharing the buffers of the shards that are already on their devices."""
    placed = jax.device_put(list(shards), list(devices))
    if ArrayImpl is None:
        return jax.make_array_from_single_device_arrays(aval.shape, sharding, placed)
    return ArrayImpl(aval, sharding, placed, committed=True, _skip_checks=True)


def reshard(value: Any, sharding: Any) -> jax.Array:
    """`jax.device_put` by transfers alone: it compiles no collective, and may share buffers."""
    if _shard_args is None or _reuse_input is None:
        return jax.device_put(value, sharding)
    return _shard_args([sharding], [None], [_reuse_input], [value])[0]


def relabel(array: jax.Array, aval: Any, sharding: Any) -> jax.Array:
    """The same buffers, on the same devices in the same order, as part of another array."""
    if _relabel is None:
        shards = [shard.data for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(aval.shape, sharding, shards)
    return _relabel(array, aval, sharding)
