"""Which values of a body may differ between its rows. All others are provably equal on all rows."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from pmap_compat._jax import tracing
from pmap_compat._jax.types import AxisName, Equation, Jaxpr
from pmap_compat._map.trace import contents, operations
from pmap_compat._map.trace.body import Body

Flags = list[bool]  # for each operand or result, whether it may differ
_HIDDEN = object()  # The name of an axis inside an inner map that has the same name.


def unequal_results(body: Body) -> list[int]:
    """The positions of the `out_axes=None` results that may differ between the rows."""

    def find() -> list[int]:
        mapped = [axis is not None for axis in body.in_axes]
        differs = Variation(body.axis.name).of_results(contents.final_jaxpr(body), mapped)
        return [i for i, axis in enumerate(body.out_axes) if axis is None and differs[i]]

    return body.memo("unequal", find) if None in body.out_axes and body.axis.size > 1 else []


class Variation:
    """Follows differences along one named axis through jaxprs."""

    def __init__(self, name: AxisName) -> None:
        self._name = name
        self._known: dict[tuple[Jaxpr, tuple[bool, ...]], Flags] = {}

    def variables(self, jaxpr: Jaxpr, inputs: Sequence[bool]) -> set[Any]:
        """The variables of `jaxpr` that may differ, if those `inputs` do."""
        inner = contents.opened(jaxpr)
        varying = {variable for variable, flag in zip(inner.invars, inputs, strict=True) if flag}
        for equation in inner.eqns:
            flags = self._of_equation(equation, _among(equation.invars, varying))
            varying.update(variable for variable, flag in zip(equation.outvars, flags) if flag)
        return varying

    def of_results(self, jaxpr: Jaxpr, inputs: Sequence[bool]) -> Flags:
        key = jaxpr, tuple(inputs)
        if key not in self._known:
            self._known[key] = _among(contents.opened(jaxpr).outvars, self.variables(jaxpr, inputs))
        return self._known[key]

    def _of_equation(self, equation: Equation, operands: Flags) -> Flags:
        name, params = equation.primitive.name, equation.params
        found = contents.of_equation(equation)
        if not (any(operands) or self._name in found.axes or found.may_call_host):
            return [False] * len(equation.outvars)
        if (body := contents.inner_map(equation)) is not None:
            inside = Variation(_HIDDEN) if body.axis.name == self._name else self
            return inside.of_results(contents.final_jaxpr(body), operands)
        if (callee := operations.callee(equation)) is not None:
            return self.of_results(callee, operands)
        if name == "cond" and not operands[0]:
            branches = [self.of_results(branch, operands[1:]) for branch in params["branches"]]
            return list(map(any, zip(*branches)))
        if name == "scan":
            return self._of_scan(equation, operands)
        if name == "while":
            return self._of_while(equation, operands)
        is_shared = (
            name in operations.SHARES_ITS_RESULT
            and self._name in operations.axis_names(equation)
            and params.get("axis_index_groups") is None
        )
        return [not is_shared] * len(equation.outvars)

    def _of_scan(self, equation: Equation, operands: Flags) -> Flags:
        jaxpr, (start, carried) = equation.params["jaxpr"], tracing.scan_counts(equation.params)
        constants, xs = operands[:start], operands[start + carried :]
        carry = self._settled(jaxpr, constants, operands[start : start + carried], xs)
        return [*carry, *self.of_results(jaxpr, [*constants, *carry, *xs])[carried:]]

    def _of_while(self, equation: Equation, operands: Flags) -> Flags:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = self._settled(params["body_jaxpr"], operands[first:second], operands[second:], [])
        (stops_apart,) = self.of_results(params["cond_jaxpr"], [*operands[:first], *carry])
        return [flag or stops_apart for flag in carry]

    def _settled(self, step: Jaxpr, before: Flags, carry: Flags, after: Flags) -> Flags:
        """The carry of a loop after any number of steps, none included."""
        while True:
            grown = list(map(operator.or_, carry, self.of_results(step, [*before, *carry, *after])))
            if grown == carry:
                return carry
            carry = grown


def _among(atoms: Sequence[Any], variables: set[Any]) -> Flags:
    return [not isinstance(atom, Literal) and atom in variables for atom in atoms]
