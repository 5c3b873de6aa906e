"""What the trace of a call shows: which inputs each result needs, and what else it does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from pmap_compat._tools.compare import comparator
from pmap_compat._tools.compare.capture import walk
from pmap_compat._tools.compare.pattern import Pattern, aside


class Traits(NamedTuple):
    """What the trace of a function says about calling it again."""

    prints: bool  # has debugging callbacks, which JAX itself is free to repeat
    has_other_effects: bool
    has_while_loop: bool
    narrowest: str  # the floating-point type with the least precision that it computes in


class Dataflow:
    def __init__(self, proceed: Callable[..., Any], pattern: Pattern) -> None:
        # Only the types of the arrays are read, which a donated one still has.
        inputs, results = _arrays(pattern.leaves), {}

        def call(values: list[Any]) -> list[Any]:
            args, kwargs = pattern.with_leaves(dict(zip(inputs, values, strict=True)))
            result = proceed(*args, **kwargs)
            results.update(_arrays({path: x for path, x, _ in walk(result, "out")}))
            return list(results.values())

        with aside():
            self._jaxpr = jax.make_jaxpr(call)(list(inputs.values()))
        self._inputs, self._results = list(inputs), list(results)
        self._needs: dict[str, frozenset[str]] = {}

    def needs(self, result: str) -> frozenset[str]:
        """The paths of the inputs that a result is computed from."""
        if result not in self._needs:
            _, used = dce_jaxpr(self._jaxpr.jaxpr, [path == result for path in self._results])
            self._needs[result] = frozenset(itertools.compress(self._inputs, used))
        return self._needs[result]

    def traits(self) -> Traits:
        effects = {type(effect).__name__ for effect in self._jaxpr.effects} - {"NamedAxisEffect"}
        debugging = {name for name in effects if "Debug" in name}
        equations = list(_equations(self._jaxpr))
        dtypes = {str(getattr(var.aval, "dtype", "")) for eqn in equations for var in eqn.outvars}
        return Traits(
            bool(debugging),
            effects != debugging,
            any(equation.primitive.name == "while" for equation in equations),
            max(dtypes, key=comparator.epsilon, default=""),
        )


def _arrays(leaves: Mapping[str, Any]) -> dict[str, Any]:
    return {path: x for path, x in leaves.items() if isinstance(x, (jax.Array, np.ndarray))}


def _equations(holder: Any) -> Iterator[Any]:
    """Those of every jaxpr in a parameter of an equation, at any depth."""
    if isinstance(holder, (tuple, list)):
        for item in holder:
            yield from _equations(item)
    elif hasattr(holder, "eqns"):
        for equation in holder.eqns:
            yield equation
            yield from _equations(list(equation.params.values()))
    elif hasattr(holder, "jaxpr"):
        yield from _equations(holder.jaxpr)
