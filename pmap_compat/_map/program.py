"""A body compiled for its devices, with the moves before and after each launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pmap_compat._arrays.layout import row_mesh, row_sharding, rows_on_mesh
from pmap_compat._arrays.leaves import is_key, on_raw_data
from pmap_compat._arrays.transfer import equivalent, has_custom_layout, place, plain_aval
from pmap_compat._errors import invalid_value_error
from pmap_compat._jax import buffers, dispatch, pacing, screening, tracing
from pmap_compat._map import devices, staging, survey
from pmap_compat._map.body import Axes, Body, struct, with_axis
from pmap_compat._map.spread import Spread


def stage(body: Body, donated: Sequence[bool], mesh: Any, slots: Spread) -> Any:
    """Trace `jit(shard_map(body))` for arguments that are already in place."""
    mapped = staging.sharded(body, mesh, slots, body.out_axes)

    def run(*args: Any) -> Any:
        return mapped(*args)

    run.__name__ = f"pmap_{body.name}"
    sharding = functools.partial(rows_on_mesh, mesh)
    jitted = jax.jit(
        run,
        in_shardings=tuple(map(sharding, body.in_axes)),
        out_shardings=tuple(map(sharding, body.out_axes)),
        donate_argnums=[i for i, flag in enumerate(donated) if flag],
        keep_unused=True,  # so that they can be donated
    )
    shapes = _shapes(body.jaxpr.in_avals, body.in_axes, slots)
    with tracing.eagerly():
        return jitted.trace(*map(struct, body.jaxpr.in_avals, shapes))


def stage_on_devices(body: Body, donated: Sequence[bool]) -> Any:
    layout = devices.layout(body)
    return stage(body, donated, row_mesh(layout.devices, layout.spread.copies), layout.spread)


def compiled_program(body: Body, donated: tuple[bool, ...]) -> Program:
    if jax.config.jax_debug_nans or not any(donated):
        donated = ()

    def build() -> Program:
        with tracing.eagerly():
            lowered = dispatch.lower(stage_on_devices(body, donated))
            return Program(body, donated, lowered.compile())

    return body.memo(("program", donated), build)


class Program:
    """Takes and returns this process's rows. It does not hold the body, which holds it."""

    def __init__(self, body: Body, donated: Sequence[bool], compiled: Any) -> None:
        layout = devices.layout(body)
        copies = layout.spread.copies
        self._name, self._compiled, self._slots = body.name, compiled, layout.local_slots
        self._in_axes, self._out_axes = body.in_axes, body.out_axes
        self._donated = donated or (False,) * len(body.in_axes)
        self._local = functools.partial(row_sharding, layout.local_devices, copies=copies)
        self.in_shardings = list(map(self._local, body.in_axes))
        self._is_padded = self._slots.is_padded
        self._spans_processes = layout.spans_processes
        self._launch: Callable[..., Any] = compiled
        inside = survey.of_body(body)
        has_collectives = bool(inside.communicates or inside.maps or self._is_padded)
        self._waits = has_collectives and pacing.pending_collectives_can_deadlock(
            layout.local_devices
        )
        if layout.spans_processes:
            whole = functools.partial(row_sharding, layout.devices, copies=copies)
            self._launch = dispatch.cross_process_launcher(compiled, layout.devices)
            self._to_global = _relabellers(body.jaxpr.in_avals, body.in_axes, layout.spread, whole)
            self._to_local = _relabellers(
                body.jaxpr.out_avals, body.out_axes, self._slots, self._local
            )
        if self._is_padded:
            whole_copy = self._local(None)
            self._pad = _resizer(staging.pad, self._slots, lambda _: whole_copy, self._local)
            self._unpad = _resizer(staging.unpad, self._slots, self._local, lambda _: whole_copy)
        self._empty_results = [
            i
            for i, (aval, axis) in enumerate(zip(body.out_avals, body.out_axes))
            if aval.size == 0 and axis is not None and aval.dtype != jax.dtypes.float0
        ]
        self._is_repeatable = not (self._spans_processes or self._is_padded or self._empty_results)
        self.needs_screening = self._is_repeatable and screening.is_needed(len(layout.devices))

    def __call__(self, leaves: Sequence[Any]) -> Sequence[Any]:
        with tracing.eagerly():
            args = list(map(self._placed, leaves, self._in_axes, self.in_shardings, self._donated))
            if self._spans_processes:
                args = [relabel(x) for relabel, x in zip(self._to_global, args)]
            results = self._paced(self._run(args))
            if self._spans_processes:
                results = [relabel(x) for relabel, x in zip(self._to_local, results)]
            for i in self._empty_results:
                results[i] = on_raw_data(_remade, results[i])
            if self._is_padded:
                for i, axis in enumerate(self._out_axes):
                    if axis is not None:
                        (results[i],) = self._paced([self._unpad(axis)(results[i])])
            return results

    def shortcut(self, leaves: Sequence[Any], result: Any) -> Any:
        """What lets calls like this one skip Python, if they would then do the same."""
        if not self._is_repeatable:
            return None
        if not all(map(_needs_no_care, leaves, self._in_axes, self.in_shardings, self._donated)):
            return None
        returned = pacing.Awaited(result) if self._waits else result
        return dispatch.shortcut(self._compiled, self.in_shardings, returned)

    def _paced(self, results: list[Any]) -> list[Any]:
        if self._waits:
            pacing.wait_for_launch(results)
        return results

    def _run(self, args: list[Any]) -> list[Any]:
        try:
            return list(self._launch(*args))
        except dispatch.InvalidValue as error:
            raise invalid_value_error(self._name, error) from None

    def _placed(self, x: Any, axis: int | None, sharding: Any, donated: bool) -> Any:
        if not isinstance(x, jax.Array):
            return place(staging.pad(x, axis, self._slots) if self._is_padded else x, sharding)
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


def _own_copy(x: jax.Array) -> Any:
    if not x.is_fully_replicated:
        raise ValueError(
            f"pmap takes each process's own rows, but got a global array of shape {x.shape} that "
            "spans several processes. Convert it with pmap_compat.to_host_local."
        )
    return x.addressable_data(0)


def survives_donation(x: jax.Array, axis: int | None, sharding: Any) -> bool:
    """Whether the legacy engine left `x` alive although placing it here may share its buffers."""
    if buffers.is_single_device_sharding(x.sharding):
        return axis is not None and len(sharding.mesh.devices) == 1
    return not equivalent(x.sharding, sharding, x.ndim)


def _needs_no_care(x: Any, axis: int | None, sharding: Any, donated: bool) -> bool:
    if has_custom_layout(x):
        return False
    if not isinstance(x, jax.Array) or x.sharding is sharding:
        return True
    if not x.is_fully_addressable or (donated and survives_donation(x, axis, sharding)):
        return False
    return x.sharding.num_devices != sharding.num_devices or equivalent(
        x.sharding, sharding, x.ndim
    )


def _shapes(avals: Sequence[Any], axes: Axes, slots: Spread) -> list[tuple[int, ...]]:
    return [with_axis(aval.shape, axis, slots.rows.size) for aval, axis in zip(avals, axes)]


def _relabellers(
    avals: Sequence[Any], axes: Axes, slots: Spread, sharding_for: Callable[[Any], Any]
) -> list[Callable[[Any], Any]]:
    """For each leaf, the conversion between a process's array and the global one, with no copy."""

    def relabeller(aval: Any, shape: tuple[int, ...], sharding: Any) -> Callable[[Any], Any]:
        if aval.dtype == jax.dtypes.float0:
            return lambda _: np.zeros(shape, jax.dtypes.float0)
        if is_key(aval):
            data = jax.eval_shape(jax.random.key_data, struct(aval, shape))
            return functools.partial(on_raw_data, relabeller(data, data.shape, sharding))
        target = plain_aval(shape, aval.dtype, aval.weak_type)
        return lambda x: buffers.relabel(x, target, sharding)

    return list(map(relabeller, avals, _shapes(avals, axes, slots), map(sharding_for, axes)))


def _resizer(
    resize: Callable[..., Any], slots: Spread, before: Callable[..., Any], after: Callable[..., Any]
) -> Callable[[int], Any]:
    """Padding happens outside the program, since an array cannot be sharded unevenly."""

    @functools.cache
    def along(axis: int) -> Any:
        return jax.jit(
            lambda x: resize(x, axis, slots), in_shardings=before(axis), out_shardings=after(axis)
        )

    return along


def _remade(empty: jax.Array) -> jax.Array:
    """XLA gives every device the whole of an empty result, whatever its sharding says."""
    aval = plain_aval(empty.shape, empty.dtype, empty.weak_type)
    devices = list(empty.sharding.addressable_devices_indices_map(empty.shape))
    shard = np.zeros(empty.sharding.shard_shape(empty.shape), empty.dtype)
    return buffers.assemble(aval, empty.sharding, [shard] * len(devices), devices)
