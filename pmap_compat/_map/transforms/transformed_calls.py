"""The pmap primitive under `vmap`, `checkify` and differentiation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import checkify
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from pmap_compat._arrays.leaves import abstractify
from pmap_compat._jax import checkify as checkify_hook
from pmap_compat._jax.private_names import CHECKIFY
from pmap_compat._jax.types import Value
from pmap_compat._map.trace import contents
from pmap_compat._map.trace.body import Body, row_struct
from pmap_compat._map.transforms import autodiff, primitive, pruning
from pmap_compat._map.transforms.primitive import pmap_p


def bind(body: Body, operands: Sequence[Value], donated: tuple[bool, ...] = ()) -> list[Value]:
    _teach_checkify(CHECKIFY.on)
    return primitive.bind(body, operands, donated)


@functools.lru_cache(maxsize=1)
def _teach_checkify(is_on: bool) -> None:
    """Not on import, since the extra's self-test touches a device."""
    if is_on:
        checkify_hook.register(pmap_p, _checked)


def _batch(
    batch: Any,
    operands: Sequence[Value],
    dims: Sequence[int | None],
    *,
    body: Body,
    donated: tuple[bool, ...],
    **_: Any,
) -> tuple[list[Value], list[int | None]]:
    """Move the `vmap` inside the map, with its axis in front of the mapped one."""
    # If the map has the vmap's name too, the vmap takes the collectives, as in the legacy engine.
    is_named = batch.name in contents.of_body(body).axes
    if all(dim is None for dim in dims) and (not is_named or batch.name == body.axis.name):
        return bind(body, operands, donated), [None] * len(body.out_axes)
    name = batch.name if is_named else None

    def batched() -> tuple[Body, list[bool]]:
        in_axes, row_dims, avals = [], [], []
        for x, dim, axis in zip(operands, dims, body.in_axes):
            if dim is not None and axis is not None:
                axis, dim = (axis + 1, dim) if dim <= axis else (axis, dim - 1)
            in_axes.append(axis)
            row_dims.append(dim)
            avals.append(row_struct(abstractify(x), axis))
        varies: list[bool] = []

        def element(*row: Value) -> tuple[list[Value], list[Value]]:
            results = body(*row)
            varies[:] = [getattr(x, "batch_dim", None) is not None for x in results]
            return autodiff.select(results, varies), [x for x, v in zip(results, varies) if not v]

        def whole(*row: Value) -> tuple[list[Value], list[int | None]]:
            parts = jax.vmap(element, tuple(row_dims), (0, None), name, batch.size)(*row)
            varying, same = map(iter, parts)
            axes = [None if axis is None else axis + v for axis, v in zip(body.out_axes, varies)]
            return [next(varying if v else same) for v in varies], axes

        return body.derive(whole, avals, in_axes), varies

    derived, varies = body.memo(("vmap", name, batch.size, tuple(dims)), batched)
    return bind(derived, operands, donated), [0 if v else None for v in varies]


def _checked(errors: frozenset[Any], operands: Sequence[Value], *, body: Body, **_: Any) -> Any:
    """Each row returns its error beside its results."""

    def with_errors() -> tuple[Body, Any]:
        saved: list[Any] = []

        def row_and_error(*row: Value) -> Any:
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
pe.custom_partial_eval_rules[pmap_p] = autodiff.partial_eval
pe.partial_eval_jaxpr_custom_rules[pmap_p] = pruning.checkpoint
pe.dce_rules[pmap_p] = pruning.prune
