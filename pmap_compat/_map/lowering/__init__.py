"""The `shard_map` that runs a body on a mesh."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pmap_compat._arrays.layout import row_spec
from pmap_compat._jax.types import Mesh, Value
from pmap_compat._map.lowering import combining, interpreter, ordering
from pmap_compat._map.lowering.scope import Scope
from pmap_compat._map.placement.spread import Spread
from pmap_compat._map.trace import contents
from pmap_compat._map.trace.body import Axes, Body


def sharded(body: Body, mesh: Mesh, slots: Spread, out_axes: Axes) -> Callable[..., Value]:
    """A function of flat arrays whose mapped axes have one entry per slot, padding included."""
    jaxpr = contents.final_jaxpr(body)

    def one_row(*row: Value) -> list[Value]:
        chain = ordering.Chain(mesh) if ordering.applies(body.axis) else None
        scope = Scope(mesh, combining.applies(body.axis), chain, ((body.axis.name, slots),))
        try:
            return interpreter.evaluate(jaxpr, row, scope)
        finally:
            scope.shared.clear()  # Its functions hold the scope.

    def one_slot(*blocks: Value) -> tuple[Value, ...]:
        row = [x if a is None else lax.squeeze(x, (a,)) for x, a in zip(blocks, body.in_axes)]
        results = zip(one_row(*row), out_axes)
        return tuple(x if a is None else lax.expand_dims(x, (a,)) for x, a in results)

    def several_slots(*blocks: Value) -> tuple[Value, ...]:
        stacked = [axis or 0 for axis in out_axes]
        results = jax.vmap(one_row, body.in_axes, stacked, slots, slots.depth)(*blocks)
        return tuple(x[0] if axis is None else x for x, axis in zip(results, out_axes))

    per_device = one_slot if slots.depth == 1 else several_slots
    return jax.shard_map(
        lambda *blocks: per_device(*map(_unread_if_empty, blocks)),
        mesh=mesh,
        in_specs=tuple(map(row_spec, body.in_axes)),
        out_specs=tuple(map(row_spec, out_axes)),
        check_vma=False,  # A row's value may differ between devices whatever its out_axes say.
    )


def _unread_if_empty(block: Value) -> Value:
    """The compiler of JAX 0.11.2 crashes on a `shard_map` that reads an empty operand."""
    return block if block.size or block.dtype == jax.dtypes.float0 else jnp.zeros_like(block)


def pad(x: Value, axis: int | None, slots: Spread) -> Value:
    """From one entry per row to one per slot."""
    if axis is None or not slots.is_padded:
        return x
    rows = np.cumsum(slots.live) - 1
    return np.take(x, rows, axis) if isinstance(x, np.ndarray) else jnp.take(x, rows, axis)


def unpad(x: Value, axis: int | None, slots: Spread) -> Value:
    if axis is None or not slots.is_padded:
        return x
    return lax.slice_in_dim(x, 0, int(slots.live.sum()), axis=axis)
