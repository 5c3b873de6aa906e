"""Running a function as if its closure held other values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from pmap_compat._jax import tracing
from pmap_compat._jax.types import Params, Value


def call(
    function: Callable[[], list[Value]], originals: Sequence[Value], replacements: Sequence[Value]
) -> list[Value]:
    """Each operation that is given one of `originals` gets its replacement."""
    trace = _Substituting(dict(zip(map(id, originals), replacements)))
    with tracing.set_current_trace(trace):
        return trace.replaced(function())


class _Substituting(jax.core.Trace):
    def __init__(self, replacements: dict[int, Value]) -> None:
        super().__init__()
        self.parent_trace, self.requires_low = tracing.current_trace(), False
        self._replacements = replacements

    def replaced(self, values: Sequence[Value]) -> list[Value]:
        return [self._replacements.get(id(x), x) for x in values]

    def process_primitive(self, primitive: Any, operands: Any, params: Params) -> Any:
        with tracing.set_current_trace(self.parent_trace):
            return primitive.bind(*self.replaced(operands), **params)

    def process_custom_jvp_call(self, *args: Any, **params: Any) -> Any:
        process = self.parent_trace.process_custom_jvp_call
        return process(*args[:-1], self.replaced(args[-1]), **params)

    def process_custom_vjp_call(self, *args: Any, **params: Any) -> Any:
        process = self.parent_trace.process_custom_vjp_call
        return process(*args[:-1], self.replaced(args[-1]), **params)

    def stage_value(self, value: Value) -> Value:
        return self.parent_trace.stage_value(*self.replaced([value]))
