"""Reducing the small leaves of a pytree together, where XLA would reduce them one by one.

On CPUs every reduction is a meeting of all the devices, which costs far more than copying a small
leaf. Other backends combine reductions themselves.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from pmap_compat._jax import opaque
from pmap_compat._map import collectives, survey
from pmap_compat._map.body import Body
from pmap_compat._map.scope import Scope

_SMALL_BYTES = 32 * 1024
_COMBINED_BYTES = 1024 * 1024
_COMBINED_LEAVES = 128  # Compile time grows faster than the leaves of one collective.
# A body must be this large to hide the compile time of combining: a fixed part, and one per leaf.
_EQUATIONS_TO_START = 400
_EQUATIONS_PER_LEAF = 8
_FEWEST_LEAVES = 16  # Fewer do not repay the fixed part.


def limit(body: Body) -> int:
    """How many reductions in a row to combine.

    Within one process, the compile time that this adds is held to a few percent of the first
    call; across processes, the round trips matter more.
    """
    if body.axis.platform != "cpu" or body.axis.size == 1:
        return 0
    if body.axis.size != body.axis.local_size:
        return sys.maxsize
    affordable = (survey.of_body(body).equations - _EQUATIONS_TO_START) // _EQUATIONS_PER_LEAF
    return affordable if affordable >= _FEWEST_LEAVES else 0


def runs(equations: Sequence[Any], most: int) -> Iterator[list[Any]]:
    """The equations in order; those in one list are independent reductions of the same kind."""
    for kind, alike in itertools.groupby(equations, _kind):
        members = list(alike)
        combined = most if kind is not None else 0
        run: list[Any] = []
        results: set[Any] = set()
        size = 0
        for equation in members[:combined]:
            (operand,) = equation.invars
            if _nbytes(operand.aval) > _SMALL_BYTES and operand not in results:
                yield [equation]
                continue
            if operand in results or size > _COMBINED_BYTES or len(run) == _COMBINED_LEAVES:
                yield run
                run, results, size = [], set(), 0
            run.append(equation)
            results.update(equation.outvars)
            size += _nbytes(operand.aval)
        if run:
            yield run
        yield from ([equation] for equation in members[combined:])


def reduce_together(equation: Any, operands: Sequence[Any], scope: Scope) -> list[Any]:
    """Apply the reduction `equation` to each operand, with one collective per dtype."""
    by_type: dict[Any, list[int]] = {}
    for i, aval in enumerate(map(jax.typeof, operands)):
        by_type.setdefault((aval.dtype, aval.weak_type), []).append(i)
    results = list(operands)
    for members in by_type.values():
        parts = [operands[i] for i in members]
        joined = lax.concatenate([lax.reshape(part, (part.size,)) for part in parts], 0)
        (total,) = collectives.apply(equation, [joined], scope)
        # With constant offsets, the updates of equally shaped leaves could not share one compiled
        # kernel, and the first call would take twice as long.
        starts = opaque.scalars(np.cumsum([0, *(p.size for p in parts[:-1])], dtype=np.int32))
        for i, part, start in zip(members, parts, starts):
            flat = lax.dynamic_slice(total, (start,), (part.size,), allow_negative_indices=False)
            results[i] = lax.reshape(flat, part.shape)
    return results


def _nbytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize


def _kind(equation: Any) -> Any:
    """Equal for reductions that can share a collective; None for any other equation."""
    if equation.primitive.name not in ("psum", "pmax", "pmin") or len(equation.invars) != 1:
        return None
    has_positional_axes = any(isinstance(axis, int) for axis in equation.params["axes"])
    if has_positional_axes or isinstance(equation.invars[0], Literal):
        return None
    return equation.primitive, equation.params
