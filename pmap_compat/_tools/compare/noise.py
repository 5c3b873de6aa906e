"""How far rounding alone moves the results of a call, and which of them it swamps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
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

_NOISY_SHARE = 0.25  # of a result, or of the change in a piece of state
_ROUNDING_SHARE = 0.005  # likewise; float32 has then lost most of its digits
_WIDE_NUDGE = 8  # units in the last place
_WORSE = 8  # how much more the baseline's compiler may have rounded, on top of the usual margin


class Trials(NamedTuple):
    """Calls of a function on nudged copies of the inputs of `call`."""

    run: Callable[[Nodes, Nodes, Values], Nodes]  # takes inputs, a form for results, and `kept`
    call: Exchange
    state: Mapping[str, Node]
    kept: Values  # of the inputs that `call` has only as summaries
    narrowest: str  # the type with the least precision that the function computes in

    def measure(self, trial: int, ulps: int = 1) -> Iterator[tuple[str, Noise]]:
        inputs, values = self._nudged(trial, ulps)
        results = self.run(inputs, self.call.outputs, values)
        return _noise_between(self.call.outputs, results, self.state, inputs)

    def widened(
        self, noise: dict[str, Noise], differs: Callable[[Mapping[str, Noise]], bool]
    ) -> dict[str, Noise]:
        """`noise`, allowing for a baseline whose compiler rounded long sums worse than this one.

        Such rounding crosses kinks that one unit does not reach. What a wide nudge moves counts
        for less, so that a smooth function gains only a factor of two.
        """
        if epsilon(self.narrowest) > epsilon("float32"):  # One such unit covers any long sum.
            return noise
        wider = dict(noise)
        least: dict[str, float] = {}
        for trial in range(TRIALS, 2 * TRIALS):
            for path, measured in self.measure(trial, _WIDE_NUDGE):
                wider[path] = wider.get(path, NO_NOISE) | measured.scaled(2 / _WIDE_NUDGE)
                least[path] = min(least.get(path, math.inf), measured.typical)
            if not differs(wider):
                return wider
        for node in self.call.outputs:
            narrow, wide = noise.get(node.path, NO_NOISE).typical, least.get(node.path, 0)
            if node.array and self._is_residue(node, narrow, wide):
                is_square = (elements(node.array).real >= 0).all()  # as Adam's second moment is
                wider[node.path] = wider[node.path].scaled(_WORSE**2 if is_square else _WORSE)
        return wider

    def _is_residue(self, result: Node, narrow: float, wide: float) -> bool:
        """Whether it is mostly rounding, as a gradient is that is truly zero.

        Every trial then moves most of its elements, and a `wide` one hardly more than a `narrow`.
        """
        if not (epsilon(result.kind) and 0 < wide <= 2 * narrow):
            return False
        return bool(wide > _ROUNDING_SHARE * np.median(np.abs(_own_part(result, self.state))))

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
