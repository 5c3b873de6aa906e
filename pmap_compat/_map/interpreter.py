"""Evaluating a body inside `shard_map`, with its named axes replaced by the mesh's.

This runs last, after differentiation and batching, so custom rules no longer matter.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.extend.core import ClosedJaxpr, Literal
from jax.sharding import NamedSharding

from pmap_compat._arrays.leaves import on_raw_data
from pmap_compat._jax import copying, tracing
from pmap_compat._map import collectives, combining, packed, spread, survey
from pmap_compat._map.body import Body, struct, with_axis
from pmap_compat._map.scope import Scope

# Primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_vmap_call": "call"}


def evaluate(jaxpr: Any, args: Sequence[Any], scope: Scope) -> list[Any]:
    consts = [_on_host(const) for const in getattr(jaxpr, "consts", ())]
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*inner.constvars, *inner.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    mesh = jax.sharding.get_abstract_mesh()
    plain, copy = survey.plain_equations(jaxpr), copying.Copier(mesh)
    for run in combining.runs(inner.eqns, scope.combined_reductions):
        equation, apply = run[0], _apply if len(run) == 1 else combining.reduce_together
        operands = [read(atom) for member in run for atom in member.invars]
        results = [variable for member in run for variable in member.outvars]
        if id(equation) in plain and (copied := copy(equation, operands)) is not None:
            values.update(zip(results, copied))
            continue
        # The equation's context has its settings, but also the empty mesh it was traced under.
        with (
            tracing.origin_of(equation),
            equation.ctx.manager,
            jax.sharding.use_abstract_mesh(mesh),
        ):
            values.update(zip(results, apply(equation, operands, scope)))
    return [read(atom) for atom in inner.outvars]


def _on_host(const: Any) -> Any:
    """A closed-over array becomes a constant of the program, wherever it was."""
    if not isinstance(const, jax.Array) or jax.typeof(const).sharding.mesh.empty:
        return const
    with tracing.eagerly():
        return on_raw_data(np.asarray, const)


def _apply(equation: Any, operands: list[Any], scope: Scope) -> Sequence[Any]:
    found = survey.of_equation(equation)
    primitive, params = equation.primitive, equation.params
    if found.is_serial and scope.packed and not (found.axes or found.maps):
        return _one_row_at_a_time(equation, operands, scope)
    if not found.needs_rewriting:
        return tracing.rebind(primitive, operands, params)
    if (body := survey.inner_map(equation)) is not None:
        return _inner_map(body, operands, scope)
    if survey.axis_names(equation):
        return collectives.apply(equation, operands, scope)
    if primitive.name in survey.PLACEMENTS and not _changes_memory(params):
        return operands  # A row stays on its device, as it did in the legacy engine.
    if (callee := params.get(_CALLS.get(primitive.name, "call_jaxpr"))) is not None:
        return evaluate(callee, operands, scope)
    if primitive.name == "while" and found.has_groups and scope.packed:
        return _while_in_step(equation, operands, scope)
    rewritten = {name: _rewrite(value, scope) for name, value in params.items()}
    return tracing.rebind(primitive, operands, rewritten)


def _changes_memory(params: dict[str, Any]) -> bool:
    return any(isinstance(target, jax.memory.Space) for target in params.get("devices", ()))


def _rewrite(parameter: Any, scope: Scope) -> Any:
    if isinstance(parameter, NamedSharding):
        return None
    if not any(survey.jaxprs_in(parameter)):
        return parameter
    if isinstance(parameter, tuple):
        items = [_rewrite(item, scope) for item in parameter]
        return getattr(type(parameter), "_make", tuple)(items)
    # The jit keeps constants out of the result, which control-flow primitives need.
    call = jax.jit(lambda *args: evaluate(parameter, args, scope))
    variables = getattr(parameter, "jaxpr", parameter).invars
    closed = jax.make_jaxpr(call)(*[struct(variable.aval) for variable in variables])
    return closed if isinstance(parameter, ClosedJaxpr) else closed.jaxpr


def _inner_map(body: Body, operands: Sequence[Any], outer: Scope) -> list[Any]:
    """Each device of the outer row takes its own inner row, and they then share the results."""
    if body.axis.devices is not None:
        raise ValueError(
            f"Nested pmap with explicit devices argument: {body.name} runs on the devices of the "
            "pmap around it. Pass `devices` to the outermost pmap alone."
        )
    slots = spread.within(body.axis.size, outer.copies)
    scope = outer.extended(body.axis.name, slots)

    def shared(result: Any, axis: int | None) -> Any:
        if jax.typeof(result).dtype == jax.dtypes.float0:
            return np.zeros(with_axis(result.shape, axis, slots.size), jax.dtypes.float0)
        rows = packed.gather(result, [slots], scope)
        return rows[0] if axis is None else jnp.moveaxis(rows, 0, axis)

    def one_row() -> list[Any]:
        index = scope.row([slots])
        row = [
            x if axis is None else lax.dynamic_index_in_dim(x, index, axis, keepdims=False)
            for x, axis in zip(operands, body.in_axes)
        ]
        return list(map(shared, evaluate(survey.plain_jaxpr(body), row, scope), body.out_axes))

    if slots.depth == 1:
        return one_row()
    return jax.vmap(one_row, out_axes=None, axis_name=slots, axis_size=slots.depth)()


def _one_row_at_a_time(equation: Any, operands: Sequence[Any], scope: Scope) -> Sequence[Any]:
    """Loop over a device's rows where `vmap` would change the meaning; padding has no effects."""
    alone = dataclasses.replace(scope, axes=())

    def run(*operands: Any) -> list[Any]:
        return list(_apply(equation, list(operands), alone))

    def skip(*operands: Any) -> list[Any]:
        return [
            jnp.zeros(variable.aval.shape, variable.aval.dtype) for variable in equation.outvars
        ]

    if not tracing.has_side_effects(equation.effects):
        return sequential_vmap(run)(*operands)
    live = functools.reduce(jnp.logical_and, map(scope.is_live, scope.packed))
    return sequential_vmap(lambda live, *xs: lax.cond(live, run, skip, *xs))(live, *operands)


def _while_in_step(equation: Any, operands: Sequence[Any], scope: Scope) -> Sequence[Any]:
    """A loop whose groups of rows may stop at different times.

    Its collectives involve every device, so all go on until the last group is done.
    """
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    spreads = scope.lookup(sorted(survey.of_equation(equation).communicates, key=repr))

    def part(jaxpr: Any, consts: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
        return lambda state: evaluate(jaxpr, [*consts, *state], scope)

    condition = part(params["cond_jaxpr"], operands[:first])
    advance = part(params["body_jaxpr"], operands[first:second])

    def any_running(carry: Any) -> Any:
        return packed.reduce("pmax", carry[0].astype(np.int32), spreads, scope) > 0

    def step(carry: Any) -> Any:
        running, state = carry
        state = [lax.select(running, new, old) for new, old in zip(advance(state), state)]
        return running & condition(state)[0], state

    state = list(operands[second:])
    return lax.while_loop(any_running, step, (jnp.asarray(condition(state)[0]), state))[1]
