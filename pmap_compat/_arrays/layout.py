"""The layout of pmap's arrays: which devices, in which order, under which mesh axis names."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.extend.backend
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pmap_compat._jax.types import Device, Sharding

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Every pmap uses these names, whatever its `axis_name`. The outputs of different pmaps then have
# equal shardings, and can be told from all other arrays.
ROWS = "pmap_rows"
COPIES = "pmap_copies"  # The devices that share one row, for the pmaps nested inside it.
DEFAULT_AXIS = "devices"  # Of global arrays, which are ordinary JAX arrays and not pmap's.


def clear_with_jax(cache: Any) -> None:
    """Call `cache.cache_clear()` whenever JAX drops its own caches or its backends."""
    register = getattr(jax.extend.backend, "register_backend_cache", None)
    if register is not None:
        register(cache, "pmap_compat")


def device_cache(function: _Function) -> _Function:
    """Memoise a function whose results hold devices."""
    cached = functools.lru_cache(maxsize=4096)(function)
    clear_with_jax(cached)
    return cached  # type: ignore[return-value]


def default_devices(backend: Any = None) -> list[Device]:
    """All devices in pmap's order: process by process, which `jax.devices()` need not be."""
    processes = range(jax.process_count(backend))
    return [device for p in processes for device in jax.local_devices(p, backend)]


def default_mesh() -> Mesh:
    return Mesh(np.array(default_devices()), (DEFAULT_AXIS,))


def is_local(device: Device) -> bool:
    return device.process_index == device.client.process_index()


def checked_devices(devices: Iterable[Device] | None, caller: str) -> tuple[Device, ...]:
    """The `devices` argument of `caller` as a tuple; the local devices if it is None."""
    if devices is None:
        return tuple(jax.local_devices())
    listed = tuple(devices) if isinstance(devices, Iterable) else ()
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise ValueError(
            f"{caller}: `devices` must be a non-empty, flat sequence of devices, such as "
            f"jax.local_devices(), but got {devices!r}."
        )
    if len(set(listed)) < len(listed):
        repeated = [d for d, times in collections.Counter(listed).items() if times > 1]
        raise ValueError(
            f"{caller}: `devices` has duplicates: {repeated}. List each device once; for several "
            "rows on one device, use pmap(..., oversubscribe=True)."
        )
    return listed


def checked_local_devices(devices: Iterable[Device] | None, caller: str) -> tuple[Device, ...]:
    listed = checked_devices(devices, caller)
    if not all(map(is_local, listed)):
        raise ValueError(
            f"{caller}: `devices` includes devices of other processes. Pass jax.local_devices(), "
            "and use pmap_compat.to_global for an array that spans the processes."
        )
    return listed


@device_cache
def row_mesh(devices: tuple[Device, ...], copies: int = 1) -> Mesh:
    if copies == 1:
        return Mesh(np.array(devices), (ROWS,))
    return Mesh(np.array(devices).reshape(-1, copies), (ROWS, COPIES))


def abstract_row_mesh(width: int, copies: int) -> Any:
    sizes, names = ((width,), (ROWS,)) if copies == 1 else ((width, copies), (ROWS, COPIES))
    return jax.sharding.AbstractMesh(sizes, names, (jax.sharding.AxisType.Auto,) * len(names))


def row_spec(axis: int | None, names: Any = ROWS) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, names)


def row_sharding(
    devices: tuple[Device, ...], axis: int | None = 0, copies: int = 1
) -> NamedSharding:
    """The same object for the same layout, so that "already in place" is an identity test."""
    return _row_sharding(devices, axis, copies)


@device_cache
def _row_sharding(devices: tuple[Device, ...], axis: int | None, copies: int) -> NamedSharding:
    return rows_on_mesh(row_mesh(devices, copies), axis)


@device_cache
def rows_on_mesh(mesh: Any, axis: int | None) -> NamedSharding:
    return NamedSharding(mesh, row_spec(axis))


def is_row_sharding(sharding: Sharding) -> bool:
    """Whether this is the sharding of an array that came from pmap or from our helpers."""
    return (
        isinstance(sharding, NamedSharding)
        and sharding.mesh.axis_names[:1] == (ROWS,)
        and isinstance(sharding.mesh, Mesh)
    )
