"""Choosing the devices of an outermost map, as the legacy engine chose them."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pmap_compat._arrays.layout import checked_devices, default_devices, is_local, row_mesh
from pmap_compat._arrays.virtual import has_virtual
from pmap_compat._errors import DeviceCountError, count
from pmap_compat._jax import tracing
from pmap_compat._jax.types import Device, Mesh
from pmap_compat._map.options import Options
from pmap_compat._map.placement import spread
from pmap_compat._map.placement.spread import Spread
from pmap_compat._map.trace import contents
from pmap_compat._map.trace.body import UNNAMED, Axis, Body

_CACHE_KEY_HAS_DEVICES = ("tpu",)


@dataclasses.dataclass(frozen=True)
class Placement:
    devices: tuple[Device, ...]  # all that run the program
    local_devices: tuple[Device, ...]
    spread: Spread
    local_slots: Spread  # the same slots, as this process's arrays number their rows

    @property
    def mesh(self) -> Mesh:
        return row_mesh(self.devices, self.spread.copies)

    @property
    def spans_processes(self) -> bool:
        return len(self.devices) > len(self.local_devices)

    def alone(self) -> Placement:
        """This process's part, which can run by itself if no data crosses the axis."""
        if not self.spans_processes:
            return self
        slots = self.spread
        mine = np.array(list(map(is_local, self.devices[:: slots.copies])))
        own = Spread(slots.size, slots.rows[mine], slots.live[mine], slots.copies)
        return dataclasses.replace(self, devices=self.local_devices, spread=own)


def mapped_axis(options: Options, local_size: int, source: str) -> Axis:
    devices = None if options.devices is None else checked_devices(options.devices, "pmap")
    pool = devices or default_devices(options.backend)
    local = sum(map(is_local, pool))
    if not local:
        raise ValueError(
            f"pmap: none of `devices` belongs to process {jax.process_index()}, which made this "
            "call. Call it only on the processes that own those devices."
        )
    if local == len(pool) or tracing.axis_is_bound(UNNAMED):
        sizes = [local_size]
    elif devices is None:
        sizes = [local_size * jax.process_count(options.backend), local_size]
    else:
        sizes = [max(1, local_size * len(pool) // local)]
    if options.axis_size is not None and options.axis_size not in sizes:
        raise ValueError(
            f"pmap: the specified axis_size {options.axis_size} doesn't match the mapped size "
            f"{sizes[0]}, which comes from {source}. Leave `axis_size` out, or set it to the "
            "number of rows over all processes."
        )
    return Axis(
        name=UNNAMED if options.axis_name is None else options.axis_name,
        size=int(options.axis_size or sizes[0]),
        local_size=local_size,
        devices=devices,
        backend=options.backend,
        platform=pool[0].platform,
        fills_devices=devices is not None or (local < len(pool) and options.axis_size is None),
        oversubscribe=options.oversubscribe,
        source=source,
        rows_at_once=options.rows_at_once,
    )


def of(body: Body) -> Placement:
    return body.memo("placement", lambda: _choose(body))


def _choose(body: Body) -> Placement:
    axis = body.axis
    pool = list(axis.devices or default_devices(axis.backend))
    local = list(filter(is_local, pool))
    if axis.devices is None and axis.size == axis.local_size:
        pool = local
    width, copies = _fit(body, len(local))
    local_slots = spread.even(axis.local_size, width, copies)
    if local_slots.depth == 1 and width * copies == len(local):
        devices = pool  # Processes may then differ in their number of devices.
    else:
        devices = _first_of_each_process(body, pool, width * copies)
    if has_virtual(devices):  # The real devices share out the rows, and run the inner maps' too.
        shown = tuple(devices[::copies])
        slots = spread.even(axis.size, row_mesh(shown).size, 1)
        return Placement(shown, shown, slots, slots)
    owners = np.array([device.process_index for device in devices])
    if len(devices) % copies or np.ptp(owners.reshape(-1, copies), axis=1).any():
        raise DeviceCountError(
            f"pmap: {body.name} nests pmaps that take {copies} devices for each row, and those "
            f"must belong to one process. List `devices` in runs of {copies} from the same process."
        )
    if local_slots.depth == 1:
        slots = spread.even(len(devices) // copies, len(devices) // copies, copies)
    else:
        slots = spread.by_process(owners[::copies].tolist(), axis.local_size, copies)
    whole = Placement(tuple(devices), tuple(filter(is_local, devices)), slots, local_slots)
    return whole if communicates(body) or _shares_its_program(axis) else whole.alone()


def communicates(body: Body) -> bool:
    """Whether data crosses the body's own axis."""
    return body.axis.name in contents.of_jaxpr(contents.final_jaxpr(body)).communicates


def _shares_its_program(axis: Axis) -> bool:
    """Whether all processes compile one program for all devices, as the legacy engine did.

    Only process 0 writes to JAX's persistent cache. Where the key names the devices, the other
    processes would never find a program for just their own.
    """
    config: Any = jax.config
    has_cache = config.jax_compilation_cache_dir and config.jax_enable_compilation_cache
    return bool(has_cache) and axis.platform in _CACHE_KEY_HAS_DEVICES


def _fit(body: Body, available: int) -> tuple[int, int]:
    """How many blocks of devices this process uses, and how many devices each has."""
    axis = body.axis
    rows, wanted = axis.local_size, spread.copies_wanted(body)
    if axis.oversubscribe:
        width = math.ceil(rows / math.ceil(rows / available))
    elif rows * spread.copies_needed(body) > available:
        raise _too_few(body, available)
    else:
        width = rows
    copies = min(wanted, available // width)
    if axis.fills_devices and not axis.oversubscribe and rows * wanted < available:
        raise _too_many(body, available)
    return width, copies


def _first_of_each_process(body: Body, pool: Sequence[Device], number: int) -> list[Device]:
    owned = collections.Counter(device.process_index for device in pool)
    if len(set(owned.values())) > 1:
        raise DeviceCountError(
            f"pmap: the processes have different numbers of devices ({dict(owned)}), so each must "
            f"pass exactly one row per device, but {_rows(body)}."
        )
    taken: collections.Counter[int] = collections.Counter()
    chosen = []
    for device in pool:
        taken[device.process_index] += 1
        if taken[device.process_index] <= number:
            chosen.append(device)
    return chosen


def _rows(body: Body) -> str:
    sizes = spread.nested_sizes(body)
    if len(sizes) == 1:
        return f"{body.name} maps {count(sizes[0], 'row')} of {body.axis.source}"
    return (
        f"{body.name} nests pmaps of sizes {' x '.join(map(str, sizes))} = {math.prod(sizes)} "
        f"rows, starting from {body.axis.source}"
    )


def _too_few(body: Body, available: int) -> DeviceCountError:
    needed = body.axis.local_size * spread.copies_wanted(body)
    where = "available" if body.axis.devices is None else "listed in `devices`"
    return DeviceCountError(
        f"pmap: {_rows(body)}, which requires {needed} local devices, but only {available} "
        f"{'is' if available == 1 else 'are'} {where}. Pass oversubscribe=True to run several rows "
        "on each device, reshape the batch with pmap_compat.shard, or replace an inner pmap with "
        f"jax.vmap. With `pmap-compat run --virtual-devices {needed}`, a program sees that many."
    )


def _too_many(body: Body, available: int) -> DeviceCountError:
    rule = (
        "with several processes the leading axis size must equal the number of local devices"
        if body.axis.devices is None
        else "the leading axis size must equal the number of local devices in `devices`"
    )
    return DeviceCountError(
        f"pmap: {_rows(body)}, but {rule}, which is {available}. Pass one row per device, list "
        "just the devices to use in `devices`, or pass oversubscribe=True."
    )
