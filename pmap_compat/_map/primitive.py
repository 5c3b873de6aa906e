"""pmap as a JAX primitive, for calls that a transformation is tracing.

Its rules turn one body into another. Under `grad` or `vmap` the result then runs like any other
call, with its inputs moved and every process included. Only `jit` needs it lowered in place.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from pmap_compat._arrays.layout import Device, abstract_row_mesh, device_cache, row_sharding
from pmap_compat._arrays.leaves import abstractify, is_traced
from pmap_compat._arrays.transfer import plain_aval
from pmap_compat._errors import DeviceCountError, count
from pmap_compat._jax import tracing
from pmap_compat._map import devices, spread, staging
from pmap_compat._map.body import Body
from pmap_compat._map.program import compiled_program

pmap_p = Primitive("pmap")
pmap_p.multiple_results = True


def bind(body: Body, operands: Sequence[Any], donated: tuple[bool, ...] = ()) -> list[Any]:
    claim = None
    # Rows that do not fit are no error yet: the map may never run, as under eval_shape.
    with contextlib.suppress(DeviceCountError):
        if not _devices_are_chosen(operands):
            layout = devices.layout(body)
            claim = _claim(layout.local_devices, layout.spread.copies)
    return pmap_p.bind(*operands, body=body, donated=donated if any(donated) else (), claim=claim)


def _devices_are_chosen(operands: Sequence[Any]) -> bool:
    """Whether an enclosing jit is already bound to a mesh, which a claim could only clash with."""
    meshes = (abstractify(x).sharding.mesh for x in operands if is_traced(x))
    return tracing.has_mesh_context() or not all(mesh.empty for mesh in meshes)


@device_cache
def _claim(wanted: tuple[Device, ...], copies: int) -> Any:
    """A jaxpr that names devices. An enclosing jit finds it, and compiles for them."""
    sharding = row_sharding(wanted, None, copies)
    with tracing.eagerly():
        return jax.make_jaxpr(lambda x: lax.with_sharding_constraint(x, sharding))(0)


def _run(*operands: Any, body: Body, donated: tuple[bool, ...], claim: Any) -> list[Any]:
    return list(compiled_program(body, donated)(operands))


def _result_types(*avals: Any, body: Body, **_: Any) -> tuple[list[Any], set[Any]]:
    names = [name for name, _ in body.axis.bindings()]
    types = [jax.core.ShapedArray(a.shape, a.dtype, weak_type=a.weak_type) for a in body.out_avals]
    return types, tracing.effects_outside(body.jaxpr, names)


def _lower(context: Any, *operands: Any, body: Body, **_: Any) -> Any:
    slots = _slots_under_jit(body, context.module_context.axis_context)
    mesh = abstract_row_mesh(slots.width, slots.copies)
    # Code after the map may read any device's copy, so out_axes=None really takes row 0 here.
    stacked = tuple(axis or 0 for axis in body.out_axes)

    def run(*args: Any) -> list[Any]:
        padded = [staging.pad(x, axis, slots) for x, axis in zip(args, body.in_axes)]
        results = staging.sharded(body, mesh, slots, stacked)(*padded)
        if slots is not devices.layout(body).spread:
            # The jit could not describe a result that is split over only some of its devices.
            results = lax.with_sharding_constraint(results, NamedSharding(mesh, PartitionSpec()))
        return [
            lax.index_in_dim(x, 0, keepdims=False)
            if axis is None
            else staging.unpad(x, axis, slots)
            for x, axis in zip(results, body.out_axes)
        ]

    avals = [plain_aval(aval.shape, aval.dtype, aval.weak_type) for aval in context.avals_in]
    plain = context.replace(avals_in=avals)
    with tracing.without_mesh(), jax.disable_jit(False):
        results = mlir.lower_fun(run, multiple_results=True)(plain, *operands)
    context.set_tokens_out(plain.tokens_out)
    return results


def _slots_under_jit(body: Body, axis_context: Any) -> spread.Spread:
    available = getattr(axis_context, "num_devices", None)
    if available is None:
        raise NotImplementedError(
            f"pmap: {body.name} is called inside a shard_map, which has already divided the "
            "devices. Give that shard_map's mesh another axis, or use jax.vmap."
        )
    layout = devices.layout(body)
    if layout.spans_processes:
        raise ValueError(
            f"pmap: {body.name} has collectives across processes, so it cannot run inside jit, "
            "scan or another compiled function, which sees only this process. Move that function "
            "inside the pmap, or use pmap_compat.to_global and jax.shard_map."
        )
    if available == len(layout.devices):
        return layout.spread
    if available < len(layout.devices):
        warnings.warn(
            f"pmap: {body.name} runs on {count(available, 'device')} instead of "
            f"{len(layout.devices)}, because the jit around it is bound to those by a committed "
            "argument or by another pmap. Call it outside that jit for its full speed.",
            stacklevel=2,
        )
    slots = spread.within(body.axis.local_size, available)
    global_rows = layout.spread.rows[layout.spread.live]
    return spread.Spread(body.axis.size, global_rows[slots.rows], slots.live, slots.copies)


pmap_p.def_impl(_run)
pmap_p.def_effectful_abstract_eval(_result_types)
mlir.register_lowering(pmap_p, _lower)
tracing.lower_with_devices(pmap_p)
