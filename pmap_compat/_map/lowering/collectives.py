"""Turning a collective over the user's axis names into one over the mesh."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pmap_compat._jax import tracing
from pmap_compat._jax.types import Equation, Params, Value
from pmap_compat._map.lowering import packed
from pmap_compat._map.lowering.axis_scope import AxisScope, total_size
from pmap_compat._map.placement.spread import Spread
from pmap_compat._map.trace import operations


def apply(equation: Equation, operands: Sequence[Value], scope: AxisScope) -> list[Value]:
    primitive, params = equation.primitive, equation.params
    spreads = scope.lookup(operations.axis_names(equation))
    if primitive.name == "axis_index":
        return [scope.row(spreads)]
    if primitive.name == "ppermute":
        spreads = scope.outermost_first(spreads)  # The legacy engine ignored the order of names.
    _check(primitive.name, params, total_size(spreads))
    if positional := tuple(axis for axis in params.get("axes", ()) if isinstance(axis, int)):
        operands = tracing.rebind(primitive, operands, {**params, "axes": positional})
    # vmap refuses an all_to_all in groups, even one over an axis other than its own.
    vmapped = scope.packed if primitive.name == "all_to_all" else spreads
    if any(spread.depth > 1 for spread in vmapped):
        return [packed.apply(primitive.name, x, params, spreads, scope) for x in operands]
    return tracing.rebind(primitive, operands, _on_mesh(equation, spreads, scope))


def finish(reduction: Equation, scope: AxisScope, totals: Sequence[Value]) -> list[Value]:
    """The result of a reduction, from the total of each device's rows."""
    spreads, aval = scope.lookup(operations.axis_names(reduction)), reduction.outvars[0].aval
    total = packed.reduce_devices(reduction.primitive.name, totals[0], spreads, scope)
    return [tracing.with_weak_type(total.astype(aval.dtype), aval.weak_type)]


def _on_mesh(equation: Equation, spreads: Sequence[Spread], scope: AxisScope) -> Params:
    params = dict(equation.params)
    lines = scope.device_groups(spreads)
    wanted = params.get("axis_index_groups")
    names, groups = scope.on_mesh(
        lines.tolist() if wanted is None else [line[list(g)] for line in lines for g in wanted]
    )
    if "axis_index_groups" in params:
        params["axis_index_groups"] = groups
    elif groups is not None:
        if equation.primitive.name != "ppermute":
            raise NotImplementedError(
                f"pmap: {equation.primitive.name} is not supported over this axis of a nested "
                "pmap. Write the program as a shard_map with one mesh axis per pmap."
            )
        pairs = np.array(params["perm"], int).reshape(-1, 2) % lines.shape[1]
        params["perm"] = tuple(map(tuple, lines[:, pairs].reshape(-1, 2).tolist()))
    return {**params, operations.COLLECTIVES[equation.primitive.name]: names}


def _check(name: str, params: Params, size: int) -> None:
    groups = params.get("axis_index_groups")
    if groups is not None and sorted(i for group in groups for i in group) != list(range(size)):
        raise ValueError(
            f"pmap: the axis_index_groups of {name} must hold each index from 0 to {size - 1} "
            f"exactly once, but are {groups}."
        )
    for side in zip(*params.get("perm", ())):
        if len({index % size for index in side}) < len(side):
            raise ValueError(
                f"pmap: the sources and destinations of {name} must be unique, but are "
                f"{params['perm']} on an axis of size {size}."
            )
