"""The pmap primitive under `vmap`, `checkify` and differentiation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import checkify
from jax.interpreters import ad, batching

from pmap_compat._arrays.leaves import abstractify
from pmap_compat._jax import tracing
from pmap_compat._map import autodiff, survey
from pmap_compat._map.body import Body, struct, without_axis
from pmap_compat._map.primitive import bind, pmap_p

__all__ = ["bind"]


def _batch(
    batch: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    *,
    body: Body,
    donated: tuple[bool, ...],
    **_: Any,
) -> tuple[list[Any], list[int | None]]:
    """Move the `vmap` inside the map, with its axis in front of the mapped one."""
    # If the map has the vmap's name too, the vmap takes the collectives, as in the legacy engine.
    is_named = batch.name in survey.of_body(body).axes
    if all(dim is None for dim in dims) and (not is_named or batch.name == body.axis.name):
        return bind(body, operands, donated), [None] * len(body.out_axes)
    name = batch.name if is_named else None

    def batched() -> Body:
        in_axes, row_dims, avals = [], [], []
        for x, dim, axis in zip(operands, dims, body.in_axes):
            if dim is not None and axis is not None:
                axis, dim = (axis + 1, dim) if dim <= axis else (axis, dim - 1)
            in_axes.append(axis)
            row_dims.append(dim)
            avals.append(struct(abstractify(x), without_axis(abstractify(x).shape, axis)))
        out_axes = [None if axis is None else axis + 1 for axis in body.out_axes]
        inner = jax.vmap(lambda *row: body(*row), tuple(row_dims), 0, name, batch.size)
        return body.derive(lambda *row: (inner(*row), out_axes), avals, in_axes)

    derived = body.memo(("vmap", name, batch.size, tuple(dims)), batched)
    return bind(derived, operands, donated), [0] * len(body.out_axes)


def _checked(errors: frozenset[Any], operands: Sequence[Any], *, body: Body, **_: Any) -> Any:
    """Each row returns its error beside its results."""

    def with_errors() -> tuple[Body, Any]:
        saved: list[Any] = []

        def row_and_error(*row: Any) -> Any:
            error, results = checkify.checkify(lambda *xs: body(*xs), errors)(*row)
            parts, structure = jax.tree_util.tree_flatten(error)
            saved.append(structure)
            return [*results, *parts], [*body.out_axes, *[0] * len(parts)]

        return body.derive(row_and_error, body.jaxpr.in_avals, body.in_axes), saved[0]

    derived, structure = body.memo(("checkify", errors), with_errors)

    outputs = bind(derived, operands)
    return structure.unflatten(outputs[len(body.out_axes) :]), outputs[: len(body.out_axes)]


ad.primitive_jvps[pmap_p] = autodiff.jvp
ad.primitive_transposes[pmap_p] = autodiff.transpose
batching.fancy_primitive_batchers[pmap_p] = _batch
tracing.register_checkify(pmap_p, _checked)
