"""Array construction without the checks and copies of the public functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pmap_compat._jax import LEGACY_ENGINE_IS_DEFAULT, VERSION, find

ArrayImpl = find("array:ArrayImpl")
_batched_put = find("lib:xla_client.batched_device_put")
_shard_args = find("interpreters.pxla:shard_args")
_reuse_input = find("lib:xla_client.ArrayCopySemantics.REUSE_INPUT")
_relabel = find("array:ArrayImpl._rewrap_with_aval_and_sharding")
_any_shard = find("array:ArrayImpl._fully_replicated_shard")
_shards = find("array:ArrayImpl._arrays")
_raw_layout = find("array:ArrayImpl._pjrt_layout")


def shard_at(array: jax.Array, position: int) -> jax.Array:
    """One addressable shard. The public way builds an index for each of them."""
    if _shards is None:
        return array.addressable_shards[position].data
    return array._arrays[position]  # type: ignore[attr-defined]


def all_shards(array: jax.Array) -> list[jax.Array]:
    if _shards is None:
        return [shard.data for shard in array.addressable_shards]
    return array._arrays  # type: ignore[attr-defined]


def first_shard(array: jax.Array, shard_aval: Any, replicated: Any) -> jax.Array:
    """Shard 0, without making an array of every other one: half the cost on 8 devices.

    `replicated` is a replicated sharding over the same devices, in the same order.
    """
    if _relabel is None or _any_shard is None:
        return shard_at(array, 0)
    if VERSION < (0, 12):  # Later releases check that the array is replicated.
        return _any_shard(array)
    return _any_shard(_relabel(array, shard_aval, replicated))


def single_device_sharding(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def is_single_device_sharding(sharding: Any) -> bool:
    """Not the same as having one device: a mesh may have just one."""
    return type(sharding).__name__ == "SingleDeviceSharding"


def uncommitted(array: jax.Array) -> jax.Array:
    """A single-device array's buffer, free to move to wherever it is next used."""
    if ArrayImpl is None:
        return jax.device_put(np.asarray(array))
    aval = array.aval
    return ArrayImpl(aval, array.sharding, [array], committed=False, _skip_checks=True)


def assemble(
    aval: Any, sharding: Any, shards: Sequence[Any], devices: Sequence[Any], copy: bool = False
) -> jax.Array:
    """An array from one NumPy or single-device shard per addressable device, in one transfer."""
    if _batched_put is None:
        placed = jax.device_put(list(shards), list(devices), may_alias=not copy)
        return jax.make_array_from_single_device_arrays(aval.shape, sharding, placed)
    return _batched_put(aval, sharding, shards, devices, True, copy)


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


def memory_layout(array: Any) -> Any:
    """Hashable, or None where it is unknown. The public `format` takes eight times as long."""
    if LEGACY_ENGINE_IS_DEFAULT:
        return None
    try:
        return array.format.layout if _raw_layout is None else array._pjrt_layout
    except jax.errors.JaxRuntimeError:  # a backend without layouts
        return None


def default_format_if_other(layout: Any, sharding: Any, aval: Any) -> Any:
    """A target for `jax.device_put` with the default layout; None if `layout` is that already."""
    from jax.experimental.layout import Format, Layout

    device = next(iter(sharding.addressable_devices))
    try:
        raw = device.client.get_default_layout(aval.dtype, sharding.shard_shape(aval.shape), device)
    except jax.errors.JaxRuntimeError:
        return None
    own = layout if isinstance(layout, Layout) else Layout.from_pjrt_layout(layout)
    default = Layout.from_pjrt_layout(raw)
    is_default = (own.major_to_minor, own.tiling) == (default.major_to_minor, default.tiling)
    return None if is_default else Format(default, sharding)
