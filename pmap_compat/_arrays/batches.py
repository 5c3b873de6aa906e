"""Splitting a batch over the devices, and joining it again."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pmap_compat import _jax
from pmap_compat._arrays.layout import Device, checked_local_devices, row_sharding
from pmap_compat._arrays.leaves import Leaves, is_concrete, is_traced
from pmap_compat._arrays.reshaping import reshape_onto, reshaped_on_one_device
from pmap_compat._jax import buffers, tracing


def shard(tree: Any, devices: Sequence[Device] | None = None, *, pad: bool = False) -> Any:
    """Turn each `[batch, ...]` leaf into `[devices, batch / devices, ...]`, a row on each device.

    With `pad`, an uneven batch is first filled up with zeros, which `unshard` can drop.
    """
    targets = checked_local_devices(devices, "shard")
    leaves, number = Leaves(tree, "shard"), len(targets)
    arrays = []
    for i, x in enumerate(leaves.data):
        leaves.axis(i, 0)
        leaves.aval(i)
        leaves.require_local(i)
        missing = -x.shape[0] % number
        if missing and not pad:
            raise leaves.error(
                i,
                f"and its batch of {x.shape[0]} does not divide among {number} devices. Use a "
                f"multiple of {number}, or pass pad=True and later unshard(..., {x.shape[0]}).",
            )
        arrays.append(_padded(x, missing) if missing else x)
    shapes = [(number, x.shape[0] // number, *x.shape[1:]) for x in arrays]
    if _jax.LEGACY_ENGINE_IS_DEFAULT and not any(map(is_traced, arrays)):
        rows = [list(x.reshape(shape).copy()) for x, shape in zip(arrays, shapes)]
        return leaves.rebuild([jax.device_put_sharded(row, targets) for row in rows])
    return leaves.rebuild(reshape_onto(arrays, shapes, [row_sharding(targets)] * len(arrays)))


def unshard(tree: Any, size: int | None = None) -> Any:
    """Undo `shard`: merge the two leading axes, and keep the first `size` examples.

    The results are uncommitted arrays on one device; NumPy leaves stay on the host.
    """
    leaves = Leaves(tree, "unshard")
    results = []
    for i, x in enumerate(leaves.data):
        if np.ndim(leaves.originals[i]) < 2:
            raise leaves.error(i, "but needs the axes [devices, batch / devices] that shard makes.")
        leaves.require_local(i)
        total = x.shape[0] * x.shape[1]
        if size is not None and not 0 <= operator.index(size) <= total:
            raise leaves.error(i, f"which holds {total} examples, so `size` cannot be {size}.")
        results.append(_merged(x, (total, *x.shape[2:]), size))
    return leaves.rebuild(results)


def _merged(x: Any, shape: tuple[int, ...], size: int | None) -> Any:
    if not is_concrete(x):
        return x.reshape(shape)[:size]
    merged = reshaped_on_one_device(x, shape, min(x.devices(), key=lambda device: device.id))
    with tracing.eagerly():
        return buffers.uncommitted(merged if size is None else merged[:size])


def _padded(x: Any, missing: int) -> Any:
    widths = [(0, missing)] + [(0, 0)] * (x.ndim - 1)
    if is_traced(x):
        return jnp.pad(x, widths)
    if not isinstance(x, jax.Array):
        return np.pad(x, widths)
    whole = reshaped_on_one_device(x, x.shape, min(x.devices(), key=lambda device: device.id))
    with tracing.eagerly():
        return jnp.pad(whole, widths)
