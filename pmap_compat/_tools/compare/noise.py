"""How far rounding alone moves the results of a call, and which of them it swamps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pmap_compat._tools.compare.comparator import (
    NOISE_MARGIN,
    TRIALS,
    epsilon,
    nudged,
    peak,
    spread,
)
from pmap_compat._tools.compare.model import NO_NOISE, Exchange, Node, Nodes, Noise
from pmap_compat._tools.compare.nodes import array_pairs
from pmap_compat._tools.compare.packing import blocks, elements, summarized_size

Values = Mapping[str, np.ndarray]  # by path, in the recorded layout
Run = Callable[[Nodes, Nodes, Values], Nodes]  # takes inputs, a form for results, and `kept`
Differs = Callable[[Mapping[str, Noise]], bool]  # whether a call does so even with this noise

_NOISY_SHARE = 0.25  # of a result, or of the change in a piece of state
# In units in the last place:
_KINK_NUDGE = 8  # about as far as a long sum usually errs
_WIDEST_NUDGE = 256  # times the margin, further than any errs


class Trials(NamedTuple):
    """Calls of a function on nudged copies of the inputs of `call`."""

    run: Run
    call: Exchange
    state: Mapping[str, Node]
    kept: Values  # of the inputs that `call` has only as summaries
    narrowest: str  # the type with the least precision that the function computes in

    def noise(self, count: int, differs: Differs) -> dict[str, Noise]:
        """The noise of each result, measured for as long as the call `differs` even with it."""
        return _gathered((self._measure(trial, 1) for trial in range(count)), differs)

    def widened(
        self, noise: dict[str, Noise], differs: Differs, with_old_kernels: Run | None
    ) -> dict[str, Noise]:
        """`noise`, allowing for a baseline whose compiler rounded long sums worse than this one."""
        if with_old_kernels is None:
            return self._with_wide_nudges(noise, differs)
        old = self._replace(run=with_old_kernels)
        wider = old._with_wide_nudges(noise, differs)
        if differs(wider):
            return wider
        # That counted any gap between the two kernels as rounding, even a fault of the new one.
        # So a result keeps only as much of it as wide nudges move the old kernels' own result.
        own = with_old_kernels(self.call.inputs, self.call.outputs, self.kept)
        old = old._replace(call=self.call._replace(outputs=own))

        def within(reach: Mapping[str, Noise]) -> dict[str, Noise]:
            return _merged(
                noise, {path: reach[path] & wider[path] for path in reach.keys() & wider}
            )

        trials = (old._measure(trial, _WIDEST_NUDGE) for trial in range(TRIALS))
        return within(_gathered(trials, lambda reach: differs(within(reach))))

    def _with_wide_nudges(self, noise: dict[str, Noise], differs: Differs) -> dict[str, Noise]:
        """Every other pair of trials is wide, to cross the kinks that a coarse sum does.

        What those move counts for less, so that a smooth function gains only a factor of two.
        """
        trials = (
            self._measure(trial, _KINK_NUDGE, 2 / _KINK_NUDGE)
            if trial // 2 % 2
            else self._measure(trial, 1)
            for trial in range(TRIALS, 3 * TRIALS)
        )
        return _gathered(itertools.chain([noise], trials), differs)

    def _measure(self, trial: int, ulps: int, weight: float = 1) -> dict[str, Noise]:
        inputs, values = self._nudged(trial, ulps)
        results = self.run(inputs, self.call.outputs, values)
        found = _noise_between(self.call.outputs, results, self.state, inputs)
        return {path: noise.scaled(weight) for path, noise in found}

    def _nudged(self, trial: int, ulps: int) -> tuple[Nodes, Values]:
        nodes, values = [], dict(self.kept)
        for node in self.call.inputs:
            if node.array and epsilon(node.kind):
                dtype = max(node.kind, self.narrowest, key=epsilon)
                stored = np.frombuffer(node.array.data, node.array.storage)
                data = nudged(stored, trial, dtype, ulps).tobytes()
                if (whole := self.kept.get(node.path)) is not None:
                    rows = whole[:1] if node.array.equal_rows else whole
                    moved = nudged(rows, trial, dtype, ulps)
                    values[node.path] = np.broadcast_to(moved, whole.shape)
                node = replace(node, array=replace(node.array, data=data))
            nodes.append(node)
        return tuple(nodes), values


def _gathered(trials: Iterator[dict[str, Noise]], differs: Differs) -> dict[str, Noise]:
    noise: dict[str, Noise] = {}
    while differs(noise) and (trial := next(trials, None)) is not None:
        noise = _merged(noise, trial)
    return noise


def _merged(noise: dict[str, Noise], more: dict[str, Noise]) -> dict[str, Noise]:
    return noise | {path: noise.get(path, NO_NOISE) | size for path, size in more.items()}


def unmeasurable(
    call: Exchange, paths: Sequence[str], needs: Callable[[str], frozenset[str]]
) -> dict[str, Noise]:
    """Noise for these results, if all come from keys and integers alone, which no nudge moves.

    One may be a difference of larger values, as a joint's offset is of two positions. So it gets a
    unit of the largest result. That is not `typical`, so a change to most elements still fails.
    """
    nudgeable = {node.path for node in call.inputs if epsilon(node.kind)}
    if not paths or any(needs(path) & nudgeable for path in paths):
        return {}
    floats = [(x.path, x.kind, x.array) for x in call.outputs if x.array and epsilon(x.kind)]
    scale = min(1.0, max((peak(elements(array)) for *_, array in floats), default=0.0))
    return {
        path: Noise(min(epsilon(kind), epsilon("float32")) * scale)
        for path, kind, _ in floats
        if path in paths
    }


def too_noisy(
    outputs: Nodes, state: Mapping[str, Node], noise: Mapping[str, Noise]
) -> tuple[list[str], float]:
    """The leaves whose noise could hide a fault, and the share of the results that it swamps."""
    paths, swamped, total = [], 0, 0
    for node in outputs:
        if node.array is None:
            continue
        size = summarized_size(node.array)
        limit = _NOISY_SHARE * peak(_own_part(node, state)) / NOISE_MARGIN
        own = noise.get(node.path, NO_NOISE)
        if own.largest > limit:
            paths.append(node.path)
        swamped += size * (own.typical > limit)
        total += size
    return paths, swamped / max(total, 1)


def _noise_between(
    outputs: Nodes, results: Nodes, state: Mapping[str, Node], nudged_inputs: Nodes
) -> Iterator[tuple[str, Noise]]:
    """The noise of each result, from one call on nudged inputs."""
    moved = {node.path: node.array for node in nudged_inputs}
    for node, plain, other in array_pairs(outputs, results):
        origin = state.get(node.path)
        starts = [origin.array, moved.get(origin.path)] if origin else []
        before, after = [elements(x) if x else None for x in starts] or (None, None)
        noise = spread(elements(plain), elements(other), before, after, node.kind)
        if plain.summary and other.summary:
            sums = spread(blocks(plain.summary)[:, 2:], blocks(other.summary)[:, 2:]).largest
            if not plain.summary.blocks:  # integers, which have a digest alone
                sums = float(plain.summary.digest != other.summary.digest)
            noise = noise._replace(sums=sums)
        yield node.path, noise


def _own_part(result: Node, state: Mapping[str, Node]) -> np.ndarray:
    """Its elements or, for state, their change."""
    assert result.array is not None
    values, origin = elements(result.array).astype(np.complex128), state.get(result.path)
    return values - elements(origin.array) if origin and origin.array else values
