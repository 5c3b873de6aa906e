"""Which differences in the inputs of a call are drift: rounding that earlier calls have grown.

The call itself is judged on its recorded inputs, so this decides only about the code between calls.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pmap_compat._tools.compare.comparator import epsilon
from pmap_compat._tools.compare.leaves import Difference, array_pairs, is_identical
from pmap_compat._tools.compare.model import (
    DEFAULT_TOLERANCE,
    FunctionKey,
    Nodes,
    SampledCall,
    StoredArray,
)
from pmap_compat._tools.compare.summary import elements

_GROWTH_IN_ONE_STEP = 100.0


class Step(NamedTuple):
    """A recorded call and its partner."""

    old: SampledCall
    new: SampledCall
    inputs: list[Difference]
    has_rounding: bool  # on equal inputs its results differ, or its inputs differ only slightly


class Drift:
    """Follows the sampled calls of a run in order."""

    def __init__(self, steps: Sequence[Step], knows_sources: bool) -> None:
        self._knows_sources = knows_sources
        # A run that computes every sampled call to the same bits has nothing to drift from.
        self._is_possible = any(step.has_rounding for step in steps)
        # Once drift has flipped a choice, such as a game's move, anything may follow from that.
        self._flips_choices = any(map(self._flips_a_choice, steps))
        self._has_skipped_calls = False
        self._numbers: dict[FunctionKey, int] = defaultdict(int)
        self._typical = 0.0  # how far the results have drifted so far
        self._by_shape: dict[tuple[int, ...], float] = defaultdict(float)  # the worst of each
        self._drifting: set[tuple[FunctionKey, str]] = set()
        self._independent: dict[tuple[FunctionKey, str], bool] = {}

    def explained(self, step: Step) -> dict[str, float]:
        """The inputs whose difference is drift, each with its relative size."""
        key = step.old.key
        self._has_skipped_calls |= step.old.number > self._numbers[key] + 1
        self._numbers[key] = step.old.number
        differing = {entry.path for entry in step.inputs if entry.kind == "values"}
        fed_back, found = self._fed_back(step), {}
        for node, old, new in array_pairs(step.old.inputs, step.new.inputs):
            leaf = key, node.path
            if node.path in differing and self._is_possible and not _has_new_nans(old, new):
                size = _distance(old, new)
                if node.path in fed_back:
                    found[node.path] = size
                elif leaf in self._drifting or size <= self._reach(leaf, old):
                    found[node.path] = size
                    self._drifting.add(leaf)
            if not is_identical(old, new):
                self._independent[leaf] = False
            elif self._typical > DEFAULT_TOLERANCE:  # as data is: it takes no notice of the drift
                self._independent.setdefault(leaf, True)
        self._note_results(step.old.outputs, step.new.outputs)
        return found

    def _fed_back(self, step: Step) -> set[str]:
        """The inputs that are, in both runs, the very array that a watched call last returned."""
        sources = {node.path: node.source for node in step.old.inputs}
        return {
            node.path
            for node in step.new.inputs
            if node.source and (node.source == sources.get(node.path) or not self._knows_sources)
        }

    def _flips_a_choice(self, step: Step) -> bool:
        return (
            bool(step.inputs)
            and {entry.path for entry in step.inputs} <= self._fed_back(step)
            and any(
                not epsilon(node.kind) and not is_identical(old, new)
                for node, old, new in array_pairs(step.old.outputs, step.new.outputs)
            )
        )

    def _reach(self, leaf: tuple[FunctionKey, str], array: StoredArray) -> float:
        """How far an input can have drifted, if the program computed it from earlier results."""
        is_independent = self._independent.get(leaf, False)
        if self._flips_choices and self._has_skipped_calls:
            return math.inf
        level = 0.0 if is_independent else self._typical
        if math.prod(array.shape[1:]) > 1:  # It may be a copy or an update of such a result.
            level = max(level, self._by_shape[array.shape])
        # The gaps between samples double, so each may grow an error as much as all before it did.
        return 10 * math.sqrt(level) if self._has_skipped_calls else _GROWTH_IN_ONE_STEP * level

    def _note_results(self, recorded: Nodes, made: Nodes) -> None:
        sizes = []
        for node, old, new in array_pairs(recorded, made):
            if epsilon(node.kind):
                sizes.append(max(_distance(old, new), epsilon(node.kind)))
                self._by_shape[old.shape] = max(self._by_shape[old.shape], sizes[-1])
        self._typical = max(self._typical, statistics.median_low(sizes or [0.0]))


def _distance(old: StoredArray, new: StoredArray) -> float:
    """Relative to the recorded array's norm, and at most 1."""
    before, now = (elements(array).astype(np.complex128) for array in (old, new))
    with np.errstate(all="ignore"):
        finite = np.isfinite(before) & np.isfinite(now)
        error, norm = np.linalg.norm((now - before)[finite]), np.linalg.norm(before[finite])
        return float(error / norm if error < norm else error > 0)


def _has_new_nans(old: StoredArray, new: StoredArray) -> bool:
    return bool(np.isnan(elements(new)).any() and not np.isnan(elements(old)).any())
