"""Collectives over axes that have several rows on each device, some perhaps padding.

Each is built from two steps that keep padding out: reducing, and gathering, first over the slots
of a device (a `vmap` axis) and then over the devices. They are never differentiated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pmap_compat._arrays.leaves import on_raw_data
from pmap_compat._jax.types import Aval, DType, Params, Value
from pmap_compat._map.lowering.axis_scope import AxisScope, total_size
from pmap_compat._map.placement.spread import Spread


class _Reduction(NamedTuple):
    collective: Any
    per_group: Any
    of_two: Any
    along_axes: str  # by name, since this module is also imported on a JAX that lacks these


_REDUCTIONS = {
    "psum": _Reduction(lax.psum, jax.ops.segment_sum, lax.add, "reduce_sum"),
    "pmax": _Reduction(lax.pmax, jax.ops.segment_max, lax.max, "reduce_max"),
    "pmin": _Reduction(lax.pmin, jax.ops.segment_min, lax.min, "reduce_min"),
}


def apply(
    name: str, x: Value, params: Params, spreads: Sequence[Spread], scope: AxisScope
) -> Value:
    rows = _Connected(spreads, scope, params.get("axis_index_groups"))
    if name in _REDUCTIONS:
        return rows.reduce(name, x)
    if name == "all_gather":
        return _stack(rows.members(x), params["all_gather_dimension"], params["tiled"])
    if name == "reduce_scatter":
        axis = params["scatter_dimension"]
        part = rows.own_part(rows.reduce("psum", x), axis)
        return part if params["tiled"] else lax.squeeze(part, (axis,))
    if name == "all_to_all":
        parts = rows.members(x, split_axis=params["split_axis"])
        return _stack(parts, params["concat_axis"], tiled=True)
    if name == "ppermute":
        return on_raw_data(lambda data: rows.permute(data, params["perm"]), x)
    if name == "pbroadcast":
        return rows.members(x)[params["source"]]
    raise NotImplementedError(
        f"pmap: {name} is not supported with several rows on a device. Provide one device per row."
    )


def gather(x: Value, spreads: Sequence[Spread], scope: AxisScope) -> Value:
    """Every row's `x`, stacked along a new leading axis."""

    def stacked(data: Value) -> Value:
        shape = jnp.shape(data)
        for spread in reversed(spreads):
            data = lax.all_gather(data, spread) if spread.depth > 1 else jnp.expand_dims(data, 0)
            if spread.width > 1:
                names, groups = scope.on_mesh(scope.device_groups([spread]).tolist())
                data = lax.all_gather(data, names, axis_index_groups=groups, tiled=True)
            if spread.is_padded:
                data = data[np.flatnonzero(spread.live)]
        return data.reshape(total_size(spreads), *shape)

    return on_raw_data(stacked, x)


def reduce(name: str, x: Value, spreads: Sequence[Spread], scope: AxisScope) -> Value:
    for spread in spreads:
        if spread.is_padded:
            x = term(name, x, scope.is_live(spread))
        if spread.depth > 1:
            x = _REDUCTIONS[name].collective(x, spread)
    return reduce_devices(name, x, spreads, scope)


def reduce_devices(name: str, x: Value, spreads: Sequence[Spread], scope: AxisScope) -> Value:
    if all(spread.width == 1 for spread in spreads):
        return x
    names, groups = scope.on_mesh(scope.device_groups(spreads).tolist())
    return _REDUCTIONS[name].collective(x, names, axis_index_groups=groups)


def wide(dtype: DType) -> DType:
    """The type to reduce in. A real all-reduce rounds only once, and some refuse booleans."""
    is_narrow = dtype == np.bool_ or (jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4)
    return np.dtype(np.float32) if is_narrow else dtype


def term(name: str, x: Value, counts: Value) -> Value:
    """What a slot contributes to a reduction: `x` if it `counts`, and otherwise nothing."""
    x = jnp.asarray(x)
    return x if counts is True else lax.select(counts, x, jnp.full_like(x, _neutral(name, x.dtype)))


def empty_total(name: str, aval: Aval) -> Value:
    return lax.full(aval.shape, _neutral(name, wide(aval.dtype)), wide(aval.dtype))


def accumulate(name: str, total: Value, terms: Value) -> Value:
    """Reduce `terms`, which are stacked along their first axis, into `total`."""
    reduction = _REDUCTIONS[name]
    return reduction.of_two(total, getattr(lax, reduction.along_axes)(terms, (0,)))


class _Connected:
    """The rows that one collective connects: all of them, or those of each group."""

    def __init__(self, spreads: Sequence[Spread], scope: AxisScope, groups: Any) -> None:
        self._spreads, self._scope, self._groups = spreads, scope, groups
        self._size = total_size(spreads)
        self._group_of = np.zeros(self._size, np.int32)
        self._position = np.arange(self._size, dtype=np.int32)
        for number, group in enumerate(groups or ()):
            self._group_of[list(group)] = number
            self._position[list(group)] = range(len(group))

    def reduce(self, name: str, x: Value) -> Value:
        dtype = jnp.result_type(x)
        if wide(dtype) != dtype:
            return self.reduce(name, jnp.asarray(x, wide(dtype))).astype(dtype)
        if self._groups is None:
            return reduce(name, x, self._spreads, self._scope)
        totals = _REDUCTIONS[name].per_group(self._all(x), self._group_of, len(self._groups))
        return totals[self._own(self._group_of)]

    def members(self, x: Value, split_axis: int | None = None) -> Value:
        """The `x` of each row in this one's group; with `split_axis`, just this row's part."""
        if self._groups is None:
            rows = self._all(x)
            return rows if split_axis is None else self.own_part(rows, split_axis + 1)
        # The rows of a device share this table, and each cuts just its own piece out of it.
        table = self._all(x)[np.array(self._groups, np.int32)]
        starts = [self._own(self._group_of), *[np.int32(0)] * (table.ndim - 1)]
        sizes = [1, *table.shape[1:]]
        if split_axis is not None:
            sizes[split_axis + 2] //= table.shape[1]
            starts[split_axis + 2] = self._own(self._position) * sizes[split_axis + 2]
        return lax.dynamic_slice(table, starts, sizes)[0]

    def own_part(self, x: Value, axis: int) -> Value:
        length = x.shape[axis] // (len(self._groups[0]) if self._groups else self._size)
        return lax.dynamic_slice_in_dim(x, self._own(self._position) * length, length, axis)

    def permute(self, x: Value, pairs: Sequence[tuple[int, int]]) -> Value:
        sources = np.full(self._size, -1, np.int32)
        for source, destination in pairs:
            sources[destination % self._size] = source % self._size
        source = self._own(sources)
        received = self._all(x)[source]
        return lax.select(source >= 0, received, jnp.zeros_like(received))

    def _all(self, x: Value) -> Value:
        return gather(x, self._spreads, self._scope)

    def _own(self, table: np.ndarray) -> Value:
        return jnp.asarray(table)[self._scope.row(self._spreads)]


def _stack(members: Value, axis: int, tiled: bool) -> Value:
    moved = jnp.moveaxis(members, 0, axis)
    return lax.collapse(moved, axis, axis + 2) if tiled else moved


def _neutral(name: str, dtype: DType) -> Value:
    if name == "psum":
        return 0
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        return np.array(limits.min if name == "pmax" else limits.max, dtype)
    return -np.inf if name == "pmax" else np.inf
