"""Call a function again, beside the program, on recorded inputs and on nudged ones.

A late call is judged on the inputs that it had in the baseline, so that drift does not count. Large
inputs are not stored: both runs then call the function on their stand-ins (see `packing.unpack`).
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from pmap_compat._observers import Map, repeatable
from pmap_compat._tools.compare import comparator, old_kernels
from pmap_compat._tools.compare.alignment import patterns_for
from pmap_compat._tools.compare.dataflow import Dataflow, Traits
from pmap_compat._tools.compare.model import (
    Exchange,
    Node,
    Nodes,
    Noise,
    Repeat,
    SampledCall,
    Terms,
)
from pmap_compat._tools.compare.nodes import are_identical, differences, state_of
from pmap_compat._tools.compare.noise import Differs, Trials, Values, unmeasurable
from pmap_compat._tools.compare.pattern import Pattern, aside

_CLUSTER_TRIALS = 6


class CannotRerun(Exception):
    """Why a function cannot be called again. The text follows "because"."""


_known_traits: weakref.WeakKeyDictionary[Map, dict[Any, Traits]] = weakref.WeakKeyDictionary()


class Rerunner:
    """Repeats one call of the program."""

    def __init__(
        self,
        map: Map,
        proceed: Callable[..., Any],
        arguments: tuple[Any, Any],
        read: Callable[[Any, Nodes], Nodes],
        in_lockstep: bool,
        recorded_narrowest: str | None = None,
    ) -> None:
        """`read` captures a result in the form of some nodes.

        The processes of a cluster repeat a call only if they are `in_lockstep`. Each then repeats
        it equally often, whatever it finds, or their collectives would hang.
        """
        self._map, self._proceed, self._read, self._in_lockstep = map, proceed, read, in_lockstep
        self._pattern, self._recorded_narrowest = Pattern(*arguments), recorded_narrowest

    @functools.cached_property
    def _dataflow(self) -> Dataflow:
        return Dataflow(repeatable(self._proceed), self._pattern)

    @functools.cached_property
    def _traits(self) -> Traits:
        known, signature = _known_traits.setdefault(self._map, {}), self._pattern.signature
        if signature not in known:
            known[signature] = self._dataflow.traits()
        return known[signature]

    def needs(self, result: str) -> frozenset[str]:
        return self._dataflow.needs(result)

    @property
    def narrowest(self) -> str:
        """The type whose rounding is excused. Precision lost since the recording is a change."""
        own = self._traits.narrowest
        return min(own, self._recorded_narrowest or own, key=comparator.epsilon)

    @property
    def _obstacle(self) -> str | None:
        if jax.process_count() > 1 and not self._in_lockstep:
            return "the other processes of the cluster might not repeat the call"
        if self._traits.has_other_effects:
            return "it has side effects, such as an io_callback"
        return None

    def on_stand_ins(self, inputs: Nodes, outputs: Nodes) -> Exchange:
        """For a baseline. Recording must not show, so even a function that prints is refused."""
        if self._obstacle or self._traits.prints:
            raise CannotRerun(self._obstacle or "it has callbacks")
        if self._traits.has_while_loop and any(
            node.array and node.array.summary for node in inputs
        ):
            raise CannotRerun("its while loop might never end on stand-ins")
        exchange = Exchange(inputs, self._run(inputs, outputs, {}))
        if _count_nans(exchange.outputs) > _count_nans(outputs):
            raise CannotRerun("it gives NaN for stand-ins")
        return exchange

    def check(
        self,
        position: int,
        recorded: SampledCall,
        live: SampledCall,
        kept: Values,
        terms: Terms,
        has_failed: bool,
    ) -> Repeat:
        """What the function returns for the inputs of `recorded`, with the noise if that differs.

        `kept` has the live inputs that are too large for the baseline. For a function that
        `has_failed` already, the verdict stands, and a rough measure of the noise will do.
        """
        in_lockstep, tolerance = self._in_lockstep, terms.tolerance

        def is_ignored(path: str) -> bool:
            return bool(patterns_for(live.function, path, terms.ignore))

        def unless_ignored(nodes: Nodes) -> Nodes:
            """An ignored argument is meant to differ, so it keeps the value that it has today."""
            return tuple(node for node in nodes if not is_ignored(node.path))

        is_same = are_identical(unless_ignored(recorded.inputs), unless_ignored(live.inputs))
        is_same = is_same and not in_lockstep
        reference: SampledCall | Exchange | None = recorded
        if not is_same and not recorded.has_whole_inputs:
            reference, kept = recorded.stand_ins, {}
        if reference is None:
            raise CannotRerun("the baseline does not hold its large or donated inputs")
        inputs = unless_ignored(reference.inputs)
        inputs += tuple(node for node in live.inputs if is_ignored(node.path))
        expected, state = reference.outputs, state_of(inputs, reference.outputs)
        outputs = live.outputs if is_same else self._run(inputs, expected, kept)

        def wrong(noise: Mapping[str, Noise]) -> Iterator[str]:
            found = differences(expected, outputs, tolerance, state, noise)
            return (x.path for x in found if x.kind == "values" and not is_ignored(x.path))

        def differs(noise: Mapping[str, Noise]) -> bool:
            return any(wrong(noise))

        noise: dict[str, Noise] = {}
        is_different = differs(noise)
        if (is_different or in_lockstep) and tolerance.atol is None and not self._obstacle:
            trials = self.trials(Exchange(inputs, outputs), state, kept)
            if in_lockstep:
                noise = trials.noise(_CLUSTER_TRIALS, lambda _: True)
            else:
                noise = trials.noise(2 if has_failed else comparator.TRIALS, differs)
                if not has_failed and differs(noise):
                    noise = self._widened(trials, noise, differs)
            noise |= unmeasurable(trials.call, list(wrong(noise)), self.needs)
            is_different = differs(noise)
        return Repeat(position, reference is not recorded, outputs, noise, is_different)

    def trials(self, call: Exchange, state: Mapping[str, Node], kept: Values) -> Trials:
        return Trials(self._run, call, state, kept, self.narrowest)

    def _widened(
        self, trials: Trials, noise: dict[str, Noise], differs: Differs
    ) -> dict[str, Noise]:
        if comparator.epsilon(self.narrowest) > comparator.epsilon("float32"):
            return noise  # One such unit covers any long sum.
        if old_kernels.are_available():
            # That puts the call inside `jit`, where not every call can stand.
            with contextlib.suppress(Exception):
                return trials.widened(noise, differs, functools.partial(self._run, old=True))
        return trials.widened(noise, differs, None)

    def _run(self, inputs: Nodes, like: Nodes, kept: Values, old: bool = False) -> Nodes:
        if self._obstacle:
            raise CannotRerun(self._obstacle)
        args, kwargs = self._pattern.with_values(inputs, kept)
        proceed = self._proceed
        if old:
            proceed = functools.partial(old_kernels.call, repeatable(proceed))
        with aside():
            result = proceed(*args, **kwargs)
        del args, kwargs
        return self._read(result, like)


def _count_nans(nodes: Nodes) -> int:
    stored = (np.frombuffer(node.array.data, node.array.storage) for node in nodes if node.array)
    return sum(bool((values != values).any()) for values in stored)
