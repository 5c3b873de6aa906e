"""A body compiled for its devices, with the moves before and after each launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pmap_compat._arrays.layout import row_sharding, rows_on_mesh
from pmap_compat._arrays.leaves import is_concrete, on_raw_data
from pmap_compat._arrays.transfer import equivalent, has_custom_layout, place, plain_aval
from pmap_compat._errors import invalid_value_error
from pmap_compat._jax import buffers, call_cache, launching, pacing, tracing
from pmap_compat._jax.table import CALL_CACHE
from pmap_compat._jax.types import Mesh, PyTreeDef, Sharding, Value
from pmap_compat._map import lowering, placement, processes, survey
from pmap_compat._map.body import Body, struct, with_axis
from pmap_compat._map.spread import Spread


def jitted(body: Body, donated: Sequence[bool], mesh: Mesh, slots: Spread) -> Any:
    """`jit(shard_map(body))`, for arguments that are already in place."""
    mapped = lowering.sharded(body, mesh, slots, body.out_axes)

    def run(*args: Value) -> tuple[Value, ...]:
        return mapped(*args)

    run.__name__ = f"pmap_{body.name}"
    sharding = functools.partial(rows_on_mesh, mesh)
    return jax.jit(
        run,
        in_shardings=tuple(map(sharding, body.in_axes)),
        out_shardings=tuple(map(sharding, body.out_axes)),
        donate_argnums=[i for i, flag in enumerate(donated) if flag],
        # An unused argument can still be donated, and the call cache passes every one.
        keep_unused=any(donated) or CALL_CACHE.on,
    )


def stage(body: Body, donated: Sequence[bool], mesh: Mesh, slots: Spread) -> jax.stages.Traced:
    inputs = zip(body.jaxpr.in_avals, body.in_axes)
    with tracing.eagerly():
        return jitted(body, donated, mesh, slots).trace(
            *[struct(v, with_axis(v.shape, a, slots.rows.size)) for v, a in inputs]
        )


def stage_on_devices(body: Body, donated: Sequence[bool]) -> jax.stages.Traced:
    where = placement.of(body)
    return stage(body, donated, where.mesh, where.spread)


def compiled_program(body: Body, donated: tuple[bool, ...]) -> Program:
    def build() -> Program:
        with tracing.eagerly():
            return Program(body, donated, tracing.lower(stage_on_devices(body, donated)).compile())

    return body.memo(("program", donated), build)


class Program:
    """Takes and returns this process's rows. It does not hold the body, which holds it."""

    def __init__(self, body: Body, donated: Sequence[bool], compiled: jax.stages.Compiled) -> None:
        where, inside = placement.of(body), survey.of_body(body)
        self._name, self._compiled, self._slots = body.name, compiled, where.local_slots
        self._in_axes, self._out_axes = body.in_axes, body.out_axes
        self._donated = donated or (False,) * len(body.in_axes)
        self._local = functools.partial(
            row_sharding, where.local_devices, copies=where.spread.copies
        )
        self._in_shardings = list(map(self._local, body.in_axes))
        self._is_padded = self._slots.is_padded
        self._launch: processes.Launch = compiled
        if any(map(launching.is_refused_when_compiled, body.jaxpr.in_avals)):
            self._launch = jitted(body, donated, where.mesh, where.spread)
        if where.spans_processes:
            self._launch = processes.launcher(body, compiled, self._launch)
        self._has_run = False
        has_collectives = bool(inside.communicates or inside.maps or self._is_padded)
        self._waits = has_collectives and pacing.pending_collectives_can_deadlock(
            where.local_devices
        )
        if self._is_padded:
            whole_copy = self._local(None)
            self._pad = _resizer(lowering.pad, self._slots, lambda _: whole_copy, self._local)
            self._unpad = _resizer(lowering.unpad, self._slots, self._local, lambda _: whole_copy)
        self._empty_results = [
            i
            for i, (aval, axis) in enumerate(zip(body.out_avals, body.out_axes))
            if aval.size == 0 and axis is not None and aval.dtype != jax.dtypes.float0
        ]
        self._is_repeatable = not (where.spans_processes or self._is_padded or self._empty_results)
        self._shortcut: call_cache.Shortcut = None
        self.needs_screening = call_cache.CRASHES_ON_MISUSED_DONATION and len(where.devices) > 1

    def __call__(self, leaves: Sequence[Value]) -> list[Value]:
        with tracing.eagerly():
            if not self._has_run and CALL_CACHE.on:
                launching.placed_constants(self._compiled)
            self._has_run = True
            args = map(self._placed, leaves, self._in_axes, self._in_shardings, self._donated)
            results = self._paced(self._checked_launch(list(args)))
            for i in self._empty_results:
                results[i] = on_raw_data(_remade, results[i])
            if self._is_padded:
                for i, axis in enumerate(self._out_axes):
                    if axis is not None:
                        (results[i],) = self._paced([self._unpad(axis)(results[i])])
            return results

    def shortcut(
        self, leaves: Sequence[Value], results: list[Value], structure: PyTreeDef
    ) -> call_cache.Shortcut:
        """What lets calls like this one skip Python, if they would then do the same."""
        if not self._is_repeatable:
            return None
        if not all(map(_needs_no_care, leaves, self._in_axes, self._in_shardings, self._donated)):
            return None
        if self._shortcut is None:
            how = self._compiled, self._in_shardings, results, structure, self._waits
            self._shortcut = call_cache.shortcut(*how)
        return self._shortcut

    def _paced(self, results: list[Value]) -> list[Value]:
        if self._waits:
            pacing.wait_for_launch(results)
        return results

    def _checked_launch(self, args: list[Value]) -> list[Value]:
        if not (jax.config.jax_debug_nans or jax.config.jax_debug_infs):
            return list(self._launch(*args))
        with jax.debug_nans(False), jax.debug_infs(False):  # They raise a private type of error.
            results = list(self._launch(*args))
        for x in results:
            if jnp.issubdtype(x.dtype, jnp.inexact):
                for shard in jax.device_get(buffers.all_shards(x)):
                    if jax.config.jax_debug_nans and np.isnan(shard).any():
                        raise invalid_value_error(self._name, "nan")
                    if jax.config.jax_debug_infs and np.isinf(shard).any():
                        raise invalid_value_error(self._name, "inf")
        return results

    def _placed(self, x: Value, axis: int | None, sharding: Sharding, donated: bool) -> Value:
        if not is_concrete(x):
            return place(lowering.pad(x, axis, self._slots) if self._is_padded else x, sharding)
        if self._is_padded and axis is not None:
            return self._pad(axis)(place(x, self._local(None)))
        if x.sharding is sharding and not has_custom_layout(x):
            return x
        if not x.is_fully_addressable:
            x = _own_copy(x)
        placed = place(x, sharding)
        if donated and survives_donation(x, axis, sharding):
            return on_raw_data(lambda data: jax.device_put(data, may_alias=False), placed)
        return placed


def _own_copy(x: jax.Array) -> jax.Array:
    if not x.is_fully_replicated:
        raise ValueError(
            f"pmap takes each process's own rows, but got a global array of shape {x.shape} that "
            "spans several processes. Convert it with pmap_compat.to_host_local."
        )
    return x.addressable_data(0)


def survives_donation(x: jax.Array, axis: int | None, sharding: Sharding) -> bool:
    """Whether the legacy engine left `x` alive although placing it here may share its buffers."""
    if buffers.is_single_device_sharding(x.sharding):
        return axis is not None and len(sharding.mesh.devices) == 1
    return not equivalent(x.sharding, sharding, x.ndim)


def _needs_no_care(x: Value, axis: int | None, sharding: Sharding, donated: bool) -> bool:
    if has_custom_layout(x):
        return False
    if not is_concrete(x) or x.sharding is sharding:
        return True
    if not x.is_fully_addressable or (donated and survives_donation(x, axis, sharding)):
        return False
    return x.sharding.num_devices != sharding.num_devices or equivalent(
        x.sharding, sharding, x.ndim
    )


def _resizer(
    resize: Callable[..., Value],
    slots: Spread,
    before: Callable[[int], Sharding],
    after: Callable[[int], Sharding],
) -> Callable[[int], Callable[[Value], Value]]:
    """Padding happens outside the program, since an array cannot be sharded unevenly."""

    @functools.cache
    def along(axis: int) -> Callable[[Value], Value]:
        return jax.jit(
            lambda x: resize(x, axis, slots), in_shardings=before(axis), out_shardings=after(axis)
        )

    return along


def _remade(empty: jax.Array) -> jax.Array:
    """XLA gives every device the whole of an empty result, whatever its sharding says."""
    aval = plain_aval(empty.shape, empty.dtype, empty.weak_type)
    devices = list(empty.sharding.addressable_devices_indices_map(empty.shape))
    shard = np.zeros(empty.sharding.shard_shape(empty.shape), empty.dtype)
    with jax.transfer_guard("allow"):
        return buffers.assemble(aval, empty.sharding, [shard] * len(devices), devices)
