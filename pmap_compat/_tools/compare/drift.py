"""Which differences in the inputs of a call are drift: rounding that earlier calls have grown.

The call itself is judged on its recorded inputs, so this decides only about the code between calls.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pmap_compat._tools.compare.comparator import epsilon
from pmap_compat._tools.compare.model import (
    DEFAULT_TOLERANCE,
    FunctionKey,
    Node,
    SampledCall,
    StoredArray,
)
from pmap_compat._tools.compare.nodes import Difference, array_pairs, is_identical
from pmap_compat._tools.compare.packing import elements

_GROWTH_IN_ONE_STEP = 100.0
_ROUNDING = 1e-7  # the least that results are taken to have drifted

_Leaf = tuple[FunctionKey, str]


class Step(NamedTuple):
    """A recorded call and its partner."""

    old: SampledCall
    new: SampledCall
    inputs: list[Difference]
    has_rounding: bool  # on equal inputs its results differ, or its inputs differ only slightly


class _Levels(NamedTuple):
    """How far the results have drifted so far."""

    typical: float = 0.0  # over the results of a call
    products: float = 0.0  # the worst among those of other functions: see `_products`


class Drift:
    """Follows the sampled calls of a run in order."""

    def __init__(self, steps: Sequence[Step], knows_sources: bool) -> None:
        self._knows_sources = knows_sources
        # A run that computes every sampled call to the same bits has nothing to drift from.
        self.is_possible = any(step.has_rounding for step in steps)
        self._waiting: dict[FunctionKey, deque[Step]] = defaultdict(deque)
        for step in steps:
            self._waiting[step.old.key].append(step)
        self._has_skipped_calls = False
        self._numbers: dict[FunctionKey, int] = defaultdict(int)
        self._typical = 0.0
        self._by_function: dict[FunctionKey, float] = defaultdict(float)  # of its products
        self._by_shape: dict[tuple[int, ...], float] = defaultdict(float)
        self._flipping: set[FunctionKey] = set()  # drift has changed a choice of theirs
        self._drifting: set[_Leaf] = set()
        self._exact_at: dict[_Leaf, _Levels] = {}  # when an input was last equal to the bit

    def explained(self, step: Step) -> dict[str, float]:
        """The inputs whose difference is drift, each with its relative size."""
        key = step.old.key
        self._has_skipped_calls |= step.old.number > self._numbers[key] + 1
        self._numbers[key] = step.old.number
        others = (size for other, size in self._by_function.items() if other != key)
        levels = _Levels(self._typical, max(others, default=0.0))
        differing = {entry.path for entry in step.inputs if entry.kind == "values"}
        differing -= set(step.new.astray)
        fed_back, found = self._fed_back(step), {}
        for node, old, new in array_pairs(step.old.inputs, step.new.inputs):
            leaf = key, node.path
            if node.path in differing and self.is_possible and not _has_new_nans(old, new):
                size = _distance(old, new)
                if node.path in fed_back:
                    found[node.path] = size
                elif leaf in self._drifting or size <= self._reach(leaf, old, levels):
                    found[node.path] = size
                    self._drifting.add(leaf)
            self._exact_at[leaf] = levels if is_identical(old, new) else _Levels()
        self._note_results(step)
        return found

    def _fed_back(self, step: Step) -> set[str]:
        """The inputs that are, in both runs, the very array that a watched call last returned."""
        sources = {node.path: node.source for node in step.old.inputs}
        return {
            node.path
            for node in step.new.inputs
            if node.source and (node.source == sources.get(node.path) or not self._knows_sources)
        }

    def _reach(self, leaf: _Leaf, array: StoredArray, levels: _Levels) -> float:
        """How far an input can have drifted, if the program computed it from earlier results."""
        if self._flipping - {leaf[0]} and _is_more_than_a_number(array):
            return math.inf  # Any data may follow from another move in a game.
        # An input that stayed exact while results drifted does not come from them: it is data.
        earlier = self._exact_at.get(leaf, _Levels())
        level = 0.0 if earlier.typical else max(levels.typical, _ROUNDING)
        if _is_more_than_a_number(array):
            level = max(level, self._by_shape[array.shape])  # It may be a copy of such a result.
            if earlier.products <= DEFAULT_TOLERANCE:
                level = max(level, levels.products)
        # The gaps between samples double, so each may grow an error as much as all before it did.
        return 10 * math.sqrt(level) if self._has_skipped_calls else _GROWTH_IN_ONE_STEP * level

    def _note_results(self, step: Step) -> None:
        key, sizes = step.old.key, []
        for node, old, new in array_pairs(step.old.outputs, step.new.outputs):
            if epsilon(node.kind):
                sizes.append(_distance(old, new))
                self._by_shape[old.shape] = max(self._by_shape[old.shape], sizes[-1], _ROUNDING)
        self._typical = max(self._typical, statistics.median_high(sizes or [0.0]))
        products = [_distance(old, new) for _, old, new in _products(step)]
        self._by_function[key] = max([self._by_function[key], *products])
        waiting = self._waiting[key]
        waiting.popleft()
        # A choice that has flipped by the next sample may have done so in any call before that.
        ahead = [waiting[0]] if waiting and waiting[0].old.number > step.old.number + 1 else []
        if any(map(self._flips_a_choice, [step, *ahead])):
            self._flipping.add(key)

    def _flips_a_choice(self, step: Step) -> bool:
        differing = {entry.path for entry in step.inputs}
        return bool(differing and differing <= self._fed_back(step)) and any(
            not epsilon(node.kind) and not is_identical(old, new)
            for node, old, new in _products(step)
        )


def _products(step: Step) -> Iterator[tuple[Node, StoredArray, StoredArray]]:
    """The results that are neither state nor a metric. Another function may take them as data, in
    any shape, as a learner takes an actor's games."""
    taken = {(node.kind, node.array.shape) for node in step.old.inputs if node.array}
    for node, old, new in array_pairs(step.old.outputs, step.new.outputs):
        if (node.kind, old.shape) not in taken and _is_more_than_a_number(old):
            yield node, old, new


def _is_more_than_a_number(array: StoredArray) -> bool:
    """In each row."""
    return math.prod(array.shape[1:]) > 1


def _distance(old: StoredArray, new: StoredArray) -> float:
    """Relative to the recorded array's norm, and at most 1."""
    before, now = (elements(array).astype(np.complex128) for array in (old, new))
    with np.errstate(all="ignore"):
        finite = np.isfinite(before) & np.isfinite(now)
        error, norm = np.linalg.norm((now - before)[finite]), np.linalg.norm(before[finite])
        return float(error / norm if error < norm else error > 0)


def _has_new_nans(old: StoredArray, new: StoredArray) -> bool:
    return bool(np.isnan(elements(new)).any() and not np.isnan(elements(old)).any())
