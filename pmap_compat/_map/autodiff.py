"""Differentiating a pmap: one map for the values and residuals, one that is linear in tangents.

That split is what reverse mode needs, so no partial-evaluation rule is required.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.interpreters import ad

from pmap_compat._arrays.leaves import abstractify
from pmap_compat._arrays.transfer import plain_aval
from pmap_compat._map.body import Body
from pmap_compat._map.primitive import bind

Mask = tuple[bool, ...]


class _Linearized(NamedTuple):
    forward: Body  # the results, then the residuals that are not inputs
    forwarded: list[int | None]  # for each residual, the input that it is
    linear: Body  # from residuals and tangents to the tangents in `has_tangent`
    has_tangent: Mask


def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, body: Body, **_: Any) -> Any:
    perturbed = tuple(
        type(tangent) is not ad.Zero and _is_inexact(aval)
        for tangent, aval in zip(tangents, body.jaxpr.in_avals)
    )
    parts = body.memo(("linearize", perturbed), lambda: _linearize(body, perturbed))
    computed = iter(bind(parts.forward, primals))
    results = list(itertools.islice(computed, len(body.out_axes)))
    residuals = [next(computed) if i is None else primals[i] for i in parts.forwarded]
    operands = [*residuals, *_select(tangents, perturbed)]
    moving = bind(parts.linear, operands) if any(parts.has_tangent) else []
    zeros = [ad.Zero(abstractify(result).to_tangent_aval()) for result in results]
    return results, _replace(zeros, parts.has_tangent, moving)


def _linearize(body: Body, perturbed: Mask) -> _Linearized:
    inexact = tuple(map(_is_inexact, body.jaxpr.out_avals))
    saved: list[Any] = []

    def forward(*row: Any) -> Any:
        def differentiable(*moving: Any) -> Any:
            results = body(*_replace(row, perturbed, moving))
            return _select(results, inexact), _select(results, _negate(inexact))

        moving, push, fixed = jax.linearize(differentiable, *_select(row, perturbed), has_aux=True)
        residuals, structure = jax.tree_util.tree_flatten(push)
        positions = {id(value): i for i, value in enumerate(row)}
        forwarded = [positions.get(id(residual)) for residual in residuals]
        saved[:] = structure, forwarded, list(map(abstractify, residuals))
        computed = [residual for residual, i in zip(residuals, forwarded) if i is None]
        results = _replace(_replace(inexact, inexact, moving), _negate(inexact), fixed)
        return [*results, *computed], [*body.out_axes, *[0] * len(computed)]

    forward_body = body.derive(forward, body.jaxpr.in_avals, body.in_axes)
    structure, forwarded, residual_avals = saved
    avals = [*residual_avals, *_select(body.jaxpr.in_avals, perturbed)]
    in_axes = [0 if i is None else body.in_axes[i] for i in forwarded]
    has_tangent: list[bool] = []

    def linear(*row: Any) -> Any:
        push = structure.unflatten(row[: len(forwarded)])
        pushed = jax.make_jaxpr(push)(*row[len(forwarded) :])
        live = _depends_on_inputs(pushed.jaxpr)
        has_tangent[:] = _replace(inexact, inexact, live)
        results = jax.core.eval_jaxpr(pushed.jaxpr, pushed.consts, *row[len(forwarded) :])
        return _select(results, live), _select(body.out_axes, has_tangent)

    linear_body = body.derive(linear, avals, in_axes + _select(body.in_axes, perturbed))
    return _Linearized(forward_body, forwarded, linear_body, tuple(has_tangent))


def _depends_on_inputs(jaxpr: Any) -> list[bool]:
    """A tangent known to be zero must stay symbolic, or later operations would multiply by it."""
    reached = set(jaxpr.invars)

    def is_reached(atom: Any) -> bool:
        return not isinstance(atom, Literal) and atom in reached

    for equation in jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    return list(map(is_reached, jaxpr.outvars))


def transpose(cotangents: Sequence[Any], *operands: Any, body: Body, **_: Any) -> list[Any]:
    is_linear = tuple(map(ad.is_undefined_primal, operands))
    given = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    if not any(given):
        return [None] * len(operands)
    pullback = body.memo(
        ("transpose", is_linear, given), lambda: _transpose(body, is_linear, given)
    )
    is_first_row = np.arange(body.axis.local_size) == 0
    known = _select(operands, _negate(is_linear))
    pulled = bind(pullback, [is_first_row, *known, *_select(cotangents, given)])
    # An unmapped input reached every row of this process, so it receives their sum.
    axes = _select(body.in_axes, is_linear)
    totals = [x.sum(0, dtype=x.dtype) if axis is None else x for x, axis in zip(pulled, axes)]
    return _replace([None] * len(operands), is_linear, totals)


def _transpose(body: Body, is_linear: Mask, given: Mask) -> Body:
    is_known = _negate(is_linear)
    known_avals = _select(body.jaxpr.in_avals, is_known)
    linear_avals = _select(body.jaxpr.in_avals, is_linear)
    cotangent_axes = _select(body.out_axes, given)

    def pullback(is_first_row: Any, *row: Any) -> Any:
        known = _replace(is_known, is_known, row[: len(known_avals)])
        # With out_axes=None, the result was the first row's alone.
        cotangents = [
            jnp.where(is_first_row, x, 0) if axis is None else x
            for x, axis in zip(row[len(known_avals) :], cotangent_axes)
        ]

        def linear(*inputs: Any) -> list[Any]:
            return _select(body(*_replace(known, is_linear, inputs)), given)

        pulled = jax.linear_transpose(linear, *linear_avals)(cotangents)
        return pulled, [axis or 0 for axis in _select(body.in_axes, is_linear)]

    avals = [plain_aval((), np.dtype(bool)), *known_avals, *_select(body.jaxpr.out_avals, given)]
    return body.derive(pullback, avals, [0, *_select(body.in_axes, is_known), *cotangent_axes])


def _is_inexact(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.inexact)


def _negate(mask: Iterable[bool]) -> Mask:
    return tuple(not flag for flag in mask)


def _select(values: Iterable[Any], mask: Iterable[bool]) -> list[Any]:
    return list(itertools.compress(values, mask))


def _replace(values: Iterable[Any], mask: Iterable[bool], new: Iterable[Any]) -> list[Any]:
    remaining = iter(new)
    return [next(remaining) if flag else value for value, flag in zip(values, mask)]
