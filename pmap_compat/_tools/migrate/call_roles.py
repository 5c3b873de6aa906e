"""The roles of a map's arguments and results, as far as the values of one call show them."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pmap_compat._equality import odd_row
from pmap_compat._jax.types import Jaxpr
from pmap_compat._map.trace.body import Body
from pmap_compat._map.trace.traces import RowCall
from pmap_compat._tools.migrate import axes, whole_batch
from pmap_compat._tools.migrate.axes import BATCH, REPLICATED, ROWS
from pmap_compat._tools.migrate.facts import Signature
from pmap_compat._tools.trace.reading import to_host


class CallRoles:
    """Inputs and outputs go by their positions among the leaves.

    Attributes:
      roles: One for each input, and then for each output.
      drifting: The inputs that are state, whose rows are equal now and will not stay so.
      whole_batch: Whether `jit` could stand in for the map, with these roles.
    """

    def __init__(
        self, row: RowCall, body: Body, signature: Signature, spans_processes: bool
    ) -> None:
        self._row, self._body, self._signature = row, body, signature
        self._spans_processes = spans_processes
        given = {i for i in range(len(signature.inputs)) if self._keeps_rows(i)}
        self._differing = set(given)
        state = dict(self._state())
        while more := {i for i, j in state.items() if self._varies(j)} - self._differing:
            self._differing |= more
        self.drifting = self._differing - given
        batch, jaxpr = self._find_batch(given - state.keys())
        self._differing.update(batch)
        self.roles = [self._of_input(i, batch) for i in range(len(signature.inputs))]
        self.roles += [self._of_output(j, jaxpr) for j in range(len(signature.outputs))]
        self.whole_batch = whole_batch.judge(body, batch, jaxpr)

    def _of_input(self, i: int, batch: list[int]) -> str:
        if (axis := self._signature.inputs[i].axis) != 0:
            return axes.of_axis(axis)
        if i in batch:
            return BATCH
        return ROWS if i in self._differing else REPLICATED

    def _of_output(self, j: int, whole: Jaxpr | None) -> str:
        if (axis := self._signature.outputs[j].axis) != 0:
            return axes.of_axis(axis)
        if whole and (shape := self._body.jaxpr.out_avals[j].shape):
            grown = shape[0] * self._body.axis.size, *shape[1:]
            if whole.out_avals[j].shape == grown:
                return BATCH
        return ROWS if self._varies(j) or self._signature.has_inner_maps else REPLICATED

    def _varies(self, output: int) -> bool:
        return any(i < 0 or i in self._differing for i in self._signature.sources[output])

    def _keeps_rows(self, i: int) -> bool:
        """Whether its rows differ, or it is given in a way for which a role cannot speak."""
        leaf = self._signature.inputs[i]
        if leaf.axis is None:
            return False
        if leaf.axis or leaf.is_keyword or self._signature.has_inner_maps:
            return True
        _, rows = to_host(self._row.arguments.leaves[i]) or ("", np.zeros(1))
        mine = np.array([bool(odd_row(rows)), zlib.crc32(rows[:1].tobytes())], np.uint32)
        every = multihost_utils.process_allgather(mine) if self._spans_processes else mine[None]
        return bool(every[:, 0].any() or (every != every[0]).any())

    def _find_batch(self, able: set[int]) -> tuple[list[int], Jaxpr | None]:
        """All of `able`, or all but one argument, which may hold each device's statistics."""
        if self._signature.has_inner_maps:
            return [], None
        inputs, avals = self._signature.inputs, self._body.jaxpr.in_avals
        able = {i for i in able if not (inputs[i].is_keyword or _is_one_key(avals[i]))}
        for left_out in (None, *sorted({inputs[i].path[1] for i in able}, key=str)):
            trial = {i for i in able if inputs[i].path[1] != left_out}
            if (found := whole_batch.find_batch(self._row, self._body, trial))[0]:
                return found
        return [], None

    def _state(self) -> Iterator[tuple[int, int]]:
        """Pairs of an input and the output that is its next value.

        State looks like a part of the result, and is donated or comes back partly replicated.
        """
        signature, jaxpr = self._signature, self._body.jaxpr
        positional = {x.path[1:]: i for i, x in enumerate(signature.inputs) if not x.is_keyword}
        whole = {leaf.path: j for j, leaf in enumerate(signature.outputs)}
        results = [whole, *(axes.parts(whole).values() if () not in whole else ())]
        for position, own in axes.parts(positional).items():
            shapes = [(path, jaxpr.in_avals[i].shape) for path, i in own.items()]
            for part in results:
                if shapes != [(path, jaxpr.out_avals[j].shape) for path, j in part.items()]:
                    continue
                pairs = list(zip(own.values(), part.values()))
                equal = [j for i, j in pairs if i not in self._differing]
                if not all(map(self._varies, equal)) or (equal and position in signature.donated):
                    yield from pairs
                    break


def _is_one_key(aval: Any) -> bool:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return not aval.shape
    return aval.dtype == np.uint32 and aval.shape in ((2,), (4,))
