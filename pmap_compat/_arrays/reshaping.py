"""Reshaping an array between two row layouts, on the devices where its data already is."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from pmap_compat._arrays.leaves import is_traced
from pmap_compat._arrays.transfer import apply_in_batches, extent_of, place, plain_aval
from pmap_compat._jax import buffers

Shape = tuple[int, ...]


def reshape_onto(
    arrays: Sequence[Any], shapes: Sequence[Shape], shardings: Sequence[Any]
) -> list[Any]:
    """Each array with its new shape, under a fully addressable sharding of its leading axes."""
    results: list[Any] = [None] * len(arrays)
    sources: dict[int, list[jax.Array]] = {}
    for i, (x, shape, sharding) in enumerate(zip(arrays, shapes, shardings)):
        if is_traced(x):
            results[i] = x.reshape(shape)
        elif not isinstance(x, jax.Array):
            results[i] = place(np.array(x).reshape(shape), sharding)
        elif (shards := _shards_in_place(x, shape, sharding)) is not None:
            sources[i] = shards
        else:
            results[i] = place(_reshaped_whole(x, shape, sharding), sharding)
    wanted = [shardings[i].shard_shape(shapes[i]) for i, shards in sources.items() for _ in shards]
    flat = [shard for shards in sources.values() for shard in shards]
    reshaped = iter(apply_in_batches(_reshape, flat, wanted))
    for i, shards in sources.items():
        aval = plain_aval(shapes[i], arrays[i].dtype, arrays[i].weak_type)
        devices = list(shardings[i].mesh.devices.flat)
        results[i] = buffers.assemble_in_place(
            aval, shardings[i], [next(reshaped) for _ in shards], devices
        )
    return results


def reshaped_on_one_device(x: jax.Array, shape: Shape, device: Any) -> jax.Array:
    whole = place(x, buffers.single_device_sharding(device))
    return apply_in_batches(_reshape, [whole], [shape])[0]


def _reshaped_whole(x: jax.Array, shape: Shape, sharding: Any) -> jax.Array:
    is_spread = x.sharding.num_devices > 1
    (device,) = (sharding.mesh.devices.flat[0],) if is_spread else x.devices()
    return reshaped_on_one_device(x, shape, device)


@functools.partial(jax.jit, static_argnums=1)
def _reshape(arrays: list[jax.Array], shapes: tuple[Shape, ...]) -> list[jax.Array]:
    return [lax.reshape(x, shape) for x, shape in zip(arrays, shapes)]


def _shards_in_place(x: jax.Array, shape: Shape, sharding: Any) -> list[jax.Array] | None:
    """The shard on each target device, if all hold exactly the elements they are to have."""
    if x.sharding.device_set != sharding.device_set or x.size == 0:
        return None
    if x.sharding.memory_kind != sharding.memory_kind:
        return None
    held = {shard.device: shard for shard in x.addressable_shards}
    shards = []
    for device, index in sharding.devices_indices_map(shape).items():
        span = _span(held[device].index, x.shape)
        if span is None or span != _span(index, shape):
            return None
        shards.append(held[device].data)
    return shards


def _span(index: Sequence[Any], shape: Shape) -> range | None:
    """The positions of a block's elements in row-major order, if they are consecutive."""
    extent = extent_of(index, shape)
    first = int(np.ravel_multi_index([part[0] for part in extent], shape))
    last = int(np.ravel_multi_index([part[-1] for part in extent], shape))
    return range(first, last + 1) if last + 1 - first == math.prod(map(len, extent)) else None
