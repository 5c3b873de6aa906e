"""Copying an equation into the jaxpr being traced, which is quicker than binding it again."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Literal
from jax.sharding import NamedSharding

from pmap_compat._jax import VERSION, find, tracing

_state = find("core:trace_ctx")
_current_context = find("core:current_jaxpr_eqn_context")
_Staging = find("interpreters.partial_eval:DynamicJaxprTrace")
_Tracer = find("interpreters.partial_eval:DynamicJaxprTracer")
_as_tracer = find("interpreters.partial_eval:DynamicJaxprTrace.var_to_tracer")
_emit = find("interpreters.partial_eval:DynamicJaxprTrace.emit_eqn")

_EMIT_PARAMETERS = "self in_tracers out_avals primitive params effects source_info ctx"
_WORKS = (
    VERSION >= (0, 10)
    and None not in (_state, _current_context, _Staging, _Tracer, _as_tracer, _emit)
    and " ".join(inspect.signature(_emit).parameters) == _EMIT_PARAMETERS
)


class Copier:
    """Copies equations that were traced under no mesh into the current trace, under `mesh`."""

    def __init__(self, mesh: Any) -> None:
        self._trace = _state.trace if _WORKS and type(_state.trace) is _Staging else None
        self._typed = functools.cache(functools.partial(_type_under, mesh))
        self._context = functools.cache(functools.partial(_context_under, mesh))

    def __call__(self, equation: Any, operands: Sequence[Any]) -> list[Any] | None:
        """The results of an equation that holds no jaxpr, or None if it has to be bound."""
        trace = self._trace
        if trace is None or equation.effects:
            return None
        types = [self._typed(variable.aval) for variable in equation.outvars]
        if any(aval is None for aval in types):
            return None
        origin, tracers = tracing.source_of(equation), []
        for atom, operand in zip(equation.invars, operands):
            if type(atom) is Literal:
                operand = _as_tracer(trace, atom, origin)
            elif type(operand) is not _Tracer or operand._trace is not trace:
                return None
            tracers.append(operand)
        what = equation.primitive, equation.params, equation.effects
        return _emit(trace, tracers, types, *what, origin, self._context(equation.ctx))


def _type_under(mesh: Any, aval: Any) -> Any:
    if type(aval) is not jax.core.ShapedArray:
        return None
    return aval.update(sharding=NamedSharding(mesh, aval.sharding.spec))


def _context_under(mesh: Any, context: Any) -> Any:
    with context.manager, jax.sharding.use_abstract_mesh(mesh):
        return _current_context()
