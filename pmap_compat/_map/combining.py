"""Reducing the small leaves of a pytree together, where XLA would reduce them one by one.

On CPUs every reduction is a meeting of all the devices, which costs far more than copying a small
leaf. Other backends combine reductions themselves.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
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
_EQUATIONS_PER_LEAF = 14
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
    """The equations in a valid order; those in one list are independent reductions of one kind."""
    for kind, alike in itertools.groupby(equations, _kind):
        if kind is None or not most:
            yield from ([equation] for equation in alike)
            continue
        for reductions in _independent(alike):
            chosen = _smallest(reductions, most)
            yield from _bounded(chosen)
            combined = set(map(id, chosen))
            yield from ([equation] for equation in reductions if id(equation) not in combined)


def _independent(reductions: Iterable[Any]) -> Iterator[list[Any]]:
    batch: list[Any] = []
    results: set[Any] = set()
    for equation in reductions:
        if equation.invars[0] in results:
            yield batch
            batch, results = [], set()
        batch.append(equation)
        results.update(equation.outvars)
    yield batch


def _smallest(reductions: Sequence[Any], most: int) -> list[Any]:
    """If it can, all of a shape or none: a shape that is split needs its kernels twice."""
    small = [equation for equation in reductions if _nbytes(equation) <= _SMALL_BYTES]
    small.sort(key=lambda equation: (_nbytes(equation), _shape(equation)))
    if len(small) <= most:
        return small
    whole = [equation for equation in small[:most] if _shape(equation) != _shape(small[most])]
    return whole if len(whole) >= _FEWEST_LEAVES else small[:most]


def _bounded(reductions: Sequence[Any]) -> Iterator[list[Any]]:
    run: list[Any] = []
    size = 0
    for equation in reductions:
        if size > _COMBINED_BYTES or len(run) == _COMBINED_LEAVES:
            yield run
            run, size = [], 0
        run.append(equation)
        size += _nbytes(equation)
    if run:
        yield run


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


def _shape(reduction: Any) -> tuple[int, ...]:
    return reduction.invars[0].aval.shape


def _nbytes(reduction: Any) -> int:
    aval = reduction.invars[0].aval
    return aval.size * aval.dtype.itemsize


def _kind(equation: Any) -> Any:
    """Equal for reductions that can share a collective; None for any other equation."""
    if equation.primitive.name not in ("psum", "pmax", "pmin") or len(equation.invars) != 1:
        return None
    has_positional_axes = any(isinstance(axis, int) for axis in equation.params["axes"])
    if has_positional_axes or isinstance(equation.invars[0], Literal):
        return None
    return equation.primitive, equation.params
