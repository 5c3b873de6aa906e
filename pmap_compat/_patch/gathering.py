"""Gathering an output on one device through the host, without JAX's search among its shards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pmap_compat._arrays.layout import device_cache, is_row_sharding, row_sharding
from pmap_compat._arrays.transfer import blocks, plain_aval
from pmap_compat._errors import UnsupportedJaxError
from pmap_compat._jax import buffers, guards, hooks
from pmap_compat._jax.private_names import HOST_GATHER
from pmap_compat._jax.types import Aval, Sharding
from pmap_compat._patch.ledger import Ledger


def speed_up(ledger: Ledger) -> None:
    # Whether it is `on` is asked at each use, since the self-test touches a device.
    if HOST_GATHER.applies:
        with contextlib.suppress(UnsupportedJaxError):
            ledger.wrap(hooks.array_mover(), _move)


def _move(
    stock: Callable[..., Any], arrays: Sequence[Any], to: Sequence[Sharding], layouts: Any, how: Any
) -> Sequence[jax.Array]:
    if len(arrays) == 1 and layouts[0] is None:  # as jit's C++ cache asks for them
        (x,) = arrays
        if (
            (gather := _gatherer(x.sharding, to[0], x.aval))
            and HOST_GATHER.on
            and not guards.any_is_set()
        ):
            return [gather(x)]
    return stock(arrays, to, layouts, how)


@device_cache
def _gatherer(
    source: Sharding, to: Sharding, aval: Aval
) -> Callable[[jax.Array], jax.Array] | None:
    if not (is_row_sharding(source) and any(source.spec) and source.is_fully_addressable):
        return None
    if source.num_devices == 1 or to.num_devices > 1 or not aval.size:
        return None
    whole, devices = plain_aval(aval.shape, aval.dtype, aval.weak_type), list(to.device_set)
    axis = next(i for i, names in enumerate(source.spec) if names)
    positions = [block.position for block in blocks(source, aval.shape)]
    is_host_memory = (
        source.mesh.devices.flat[0].platform == "cpu" and sum(map(bool, source.spec)) == 1
    )

    def gather(x: jax.Array) -> jax.Array:
        if is_host_memory and not x.is_deleted():  # A third of the time of `np.asarray(x)`.
            shards = buffers.all_shards(x)
            joined = np.concatenate([np.asarray(shards[i]) for i in positions], axis)
        else:
            joined = np.asarray(x)
        return buffers.assemble(whole, to, [joined], devices)

    return gather


@HOST_GATHER.self_test
def _gathers() -> bool:
    hooks.array_mover()
    devices = tuple(jax.local_devices()[:2])
    rows = np.arange(6 * len(devices), dtype=np.int32).reshape(3, -1)
    x = jax.device_put(rows, row_sharding(devices[::-1], 1))
    gather = _gatherer(x.sharding, buffers.single_device_sharding(devices[-1]), x.aval)
    whole = gather(x) if gather else x  # With one device there is nothing to gather.
    return whole.devices() == {devices[-1]} and np.array_equal(whole, rows)
