"""A body compiled for its devices, and its launch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pmap_compat._arrays.layout import rows_on_mesh
from pmap_compat._arrays.leaves import on_raw_data
from pmap_compat._errors import invalid_value_error
from pmap_compat._jax import buffers, launching, pacing, tracing
from pmap_compat._jax.private_names import CALL_CACHE
from pmap_compat._jax.types import Mesh, Value
from pmap_compat._map import lowering
from pmap_compat._map.placement import device_choice
from pmap_compat._map.placement.spread import Spread
from pmap_compat._map.run import moves, processes
from pmap_compat._map.trace import contents
from pmap_compat._map.trace.body import Body, struct, with_axis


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
    where = device_choice.of(body)
    return stage(body, donated, where.mesh, where.spread)


def compiled_program(body: Body, donated: tuple[bool, ...]) -> Program:
    def build() -> Program:
        with tracing.eagerly(), processes.compiling(body):
            return Program(body, donated, tracing.lower(stage_on_devices(body, donated)).compile())

    return body.memo(("program", donated), build)


class Program:
    """Takes and returns this process's rows. It does not hold the body, which holds it."""

    def __init__(self, body: Body, donated: Sequence[bool], compiled: jax.stages.Compiled) -> None:
        where, inside = device_choice.of(body), contents.of_body(body)
        self._name, self._out_axes = body.name, body.out_axes
        self.compiled, self.where = compiled, where
        self.inputs = moves.Inputs(body, donated)
        self._launch = _launcher(body, donated, compiled)
        self._empty_results = _empty_results(body)
        is_padded = where.local_slots.is_padded
        has_collectives = bool(inside.communicates or inside.maps or is_padded)
        self.waits = has_collectives and pacing.pending_collectives_can_deadlock(
            where.mesh.local_devices
        )
        # Whether a call is a launch on this process's arrays, with nothing to do before or after.
        self.only_launches = not (where.spans_processes or is_padded or self._empty_results)
        self._has_run = False

    def __call__(self, leaves: Sequence[Value]) -> list[Value]:
        with tracing.eagerly():
            if not self._has_run and CALL_CACHE.on:
                launching.placed_constants(self.compiled)
            self._has_run = True
            results = self._paced(self._checked_launch(self.inputs.placed(leaves)))
            for i in self._empty_results:
                results[i] = on_raw_data(moves.remade, results[i])
            if padding := self.inputs.padding:
                for i, axis in enumerate(self._out_axes):
                    (results[i],) = self._paced([padding.remove(results[i], axis)])
            return results

    def _paced(self, results: list[Value]) -> list[Value]:
        if self.waits:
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


def _launcher(
    body: Body, donated: Sequence[bool], compiled: jax.stages.Compiled
) -> processes.Launch:
    where = device_choice.of(body)
    launch: processes.Launch = compiled
    if any(map(launching.is_refused_when_compiled, body.jaxpr.in_avals)):
        launch = jitted(body, donated, where.mesh, where.spread)
    return processes.launcher(body, compiled, launch) if where.spans_processes else launch


def _empty_results(body: Body) -> list[int]:
    return [
        i
        for i, (aval, axis) in enumerate(zip(body.out_avals, body.out_axes))
        if aval.size == 0 and axis is not None and aval.dtype != jax.dtypes.float0
    ]
