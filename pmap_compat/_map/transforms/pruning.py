"""Cutting up a map's equation: dropping dead code, and saving what `jax.checkpoint` allows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var
from jax.extend.core.primitives import closed_call_p
from jax.interpreters import partial_eval as pe

from pmap_compat._jax import tracing
from pmap_compat._jax.types import Equation
from pmap_compat._map.trace import contents, operations
from pmap_compat._map.trace.body import Body, under_axis
from pmap_compat._map.transforms import primitive
from pmap_compat._map.transforms.autodiff import select


def prune(used: list[bool], *more: Any) -> tuple[list[bool], Equation | None]:
    equation: Equation = next(
        x for x in more if isinstance(x, JaxprEqn)
    )  # Releases differ in the rest.
    body, donated = equation.params["body"], equation.params["donated"]
    if not any(used) and not operations.has_side_effects(equation):
        return [False] * len(equation.invars), None

    def pruned() -> tuple[Body, list[bool]]:
        jaxpr, needed = contents.pruned(body.jaxpr, body.axis, used, keep_inputs=False)
        axes = tuple(select(body.in_axes, needed)), tuple(select(body.out_axes, used))
        return Body(body.name, body.axis, jaxpr, *axes), needed

    live, needed = body.memo(("prune", tuple(used)), pruned)
    inputs, outputs = select(equation.invars, needed), select(equation.outvars, used)
    return needed, _like(equation, live, inputs, outputs, tuple(select(donated, needed)))


def checkpoint(
    policy: Callable[..., Any], unknown: Sequence[bool], present: Sequence[bool], equation: Equation
) -> tuple[Equation, Equation, Sequence[bool], Sequence[bool], list[Var]]:
    """JAX splits a plain call of one row under the policy, and each half becomes a map."""
    body = equation.params["body"]
    inputs = [Var(aval) for aval in body.jaxpr.in_avals]
    # No residual may be read from a result, which under out_axes=None is just the first row's.
    outputs = [tracing.DropVar(aval) for aval in body.jaxpr.out_avals]
    call = equation.replace(
        invars=inputs, outvars=outputs, primitive=closed_call_p, params={"call_jaxpr": body.jaxpr}
    )
    split: Any = pe.partial_eval_jaxpr_custom_rules[closed_call_p]
    *halves, unknown_out, present_out, saved = under_axis(
        body.axis, lambda: split(policy, unknown, present, call)
    )
    outer = dict(zip([*inputs, *outputs], [*equation.invars, *equation.outvars]))
    axes = dict(zip([*inputs, *outputs], body.in_axes + body.out_axes))
    for residual in halves[0].outvars:
        if residual not in outer:
            outer[residual], axes[residual] = Var(body.stacked(residual.aval, 0)), 0

    def mapped(half: Equation) -> Equation:
        part = dataclasses.replace(
            body,
            jaxpr=half.params["call_jaxpr"],
            in_axes=tuple(axes[x] for x in half.invars),
            out_axes=tuple(axes[x] for x in half.outvars),
        )
        return _like(
            equation, part, [outer[x] for x in half.invars], [outer[x] for x in half.outvars]
        )

    residuals = [outer[x] for x in saved if not isinstance(outer[x], Literal)]
    return mapped(halves[0]), mapped(halves[1]), unknown_out, present_out, residuals


def _like(
    equation: Equation,
    body: Body,
    inputs: list[Var],
    outputs: list[Var],
    donated: tuple[bool, ...] = (),
) -> Equation:
    params = {**equation.params, "body": body, "donated": donated}
    effects = primitive.effects_of(body)
    return equation.replace(invars=inputs, outvars=outputs, params=params, effects=effects)
