"""Splitting a batch over the devices, and joining it again."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pmap_compat import _jax
from pmap_compat._arrays.layout import checked_local_devices, row_sharding
from pmap_compat._arrays.leaves import Leaves, is_concrete, is_traced
from pmap_compat._arrays.reshaping import reshape_onto, reshaped_on_one_device
from pmap_compat._jax import buffers, guards, tracing
from pmap_compat._jax.types import Device, PyTree, Value


@guards.explicitly
def shard(tree: PyTree, devices: Sequence[Device] | None = None, *, pad: bool = False) -> PyTree:
    """Split a batch over the devices.

    Args:
      tree: A pytree of arrays of shape `[batch, ...]`.
      devices: Devices of this process; by default, all of them.
      pad: Whether to fill up an uneven batch with zeros, which `unshard` can drop again.

    Returns:
      The pytree, with leaves of shape `[devices, batch / devices, ...]`, each part on its device.

    Raises:
      ValueError: If the batch does not divide among the devices, and `pad` is false.

    Example:
      >>> import numpy as np, pmap_compat
      >>> pmap_compat.shard(np.zeros((32, 5))).shape
      (8, 4, 5)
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


@guards.explicitly
def unshard(tree: PyTree, size: int | None = None) -> PyTree:
    """Undo `shard`, by merging the two leading axes.

    Args:
      tree: A pytree of arrays of shape `[devices, batch / devices, ...]`.
      size: How many examples to keep; by default, all.

    Returns:
      The pytree, with uncommitted arrays on one device. NumPy leaves stay on the host.

    Raises:
      ValueError: If a leaf has fewer than two axes, or fewer than `size` examples.

    Example:
      >>> import numpy as np, pmap_compat
      >>> pmap_compat.unshard(pmap_compat.shard(np.arange(3), pad=True), 3).tolist()
      [0, 1, 2]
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


def _merged(x: Value, shape: tuple[int, ...], size: int | None) -> Value:
    if not is_concrete(x):
        return x.reshape(shape)[:size]
    merged = reshaped_on_one_device(x, shape, min(x.devices(), key=lambda device: device.id))
    with tracing.eagerly():
        return buffers.uncommitted(merged if size is None else merged[:size])


def _padded(x: Value, missing: int) -> Value:
    widths = [(0, missing)] + [(0, 0)] * (x.ndim - 1)
    if is_traced(x):
        return jnp.pad(x, widths)
    if not isinstance(x, jax.Array):
        return np.pad(x, widths)
    whole = reshaped_on_one_device(x, x.shape, min(x.devices(), key=lambda device: device.id))
    with tracing.eagerly():
        return jnp.pad(whole, widths)
