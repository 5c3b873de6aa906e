"""Match the calls of a run with those of a baseline, and judge each pair."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pmap_compat._tools.compare import alignment
from pmap_compat._tools.compare.drift import Drift, Step
from pmap_compat._tools.compare.model import (
    EXACT,
    LOST,
    NO_CALLS,
    Exchange,
    FunctionKey,
    Node,
    Nodes,
    Recording,
    Repeat,
    SampledCall,
    Terms,
    Tolerance,
)
from pmap_compat._tools.compare.nodes import (
    Difference,
    agree,
    are_identical,
    differences,
    rows_apart,
    state_of,
)
from pmap_compat._tools.compare.noise import too_noisy

_LADDER = [float(f"{digit}e{power}") for power in range(-12, 0) for digit in (1, 2, 5)]

_Pair = tuple[SampledCall | None, SampledCall | None]


@dataclass(frozen=True)
class Divergence:
    kind: str  # "different", "missing" or "new"
    process: int
    function: str
    number: int
    call: SampledCall | None  # for its place in the source; None if neither run stored one
    detail: str = ""
    inputs: list[Difference] = field(default_factory=list)
    outputs: list[Difference] = field(default_factory=list)
    inputs_drifted: bool = False  # they were not the recorded ones, but rounding explains that
    # The two sides that `outputs` came from, and whether they had the same inputs.
    sides: tuple[Exchange, Exchange] | None = None
    is_isolated: bool = False

    @property
    def has_other_arguments(self) -> bool:
        return _differ_in_form(self.inputs)


@dataclass
class Comparison:
    baseline: Recording
    run: Recording
    terms: Terms
    judged: Counter[FunctionKey] = field(default_factory=Counter)  # calls, by function
    latest: dict[FunctionKey, int] = field(default_factory=dict)  # the last of them
    divergences: list[Divergence] = field(default_factory=list)  # the earliest first
    problems: list[str] = field(default_factory=list)  # reasons to fail that belong to no call
    unjudged: dict[str, str] = field(default_factory=dict)  # functions, each with the reason
    noisy: Counter[tuple[str, str]] = field(default_factory=Counter)  # calls, by function and path
    drifted: dict[str, tuple[int, float]] = field(default_factory=dict)  # first call, largest size
    passing: float | None = None  # as both tolerances, the least round value that would agree

    @property
    def compared(self) -> int:
        return self.judged.total()

    @property
    def agrees(self) -> bool:
        return not (self.divergences or self.problems or self.unjudged)


def compare(parts: Sequence[Recording], run: Recording, terms: Terms) -> Comparison:
    """`parts` are the files of the baseline: several if each host had a launcher of its own."""
    baseline, run = alignment.align(parts, run, terms.ignore)
    found = _compare(baseline, run, terms)
    wrong = [leaf for entry in found.divergences for leaf in entry.inputs + entry.outputs]
    if found.problems or not wrong or _differ_in_form(wrong):
        return found

    def passes(value: float) -> bool:
        return _compare(baseline, run, terms._replace(tolerance=Tolerance(value, value))).agrees

    least = max(terms.tolerance.relative(), terms.tolerance.absolute(1))
    ladder = [value for value in _LADDER if value >= least]
    step = bisect.bisect_left(ladder, True, key=passes)
    found.passing = ladder[step] if step < len(ladder) else None
    return found


def _compare(baseline: Recording, run: Recording, terms: Terms) -> Comparison:
    comparison = Comparison(baseline, run, terms)
    recorded, made = baseline.by_function(), run.by_function()
    # Both runs store the same calls until they diverge, so their positions can be compared. A new
    # call goes before the recorded one that it displaced.
    position = {id(call): i - 0.5 for i, call in enumerate(run.calls)}
    position |= {id(call): i for i, call in enumerate(baseline.calls)}
    found: list[tuple[float, Divergence]] = []
    matched = []
    for key in sorted(baseline.totals.keys() | run.totals.keys()):
        before, now = baseline.totals.get(key, NO_CALLS), run.totals.get(key, NO_CALLS)
        if before.ordered and now.ordered:
            pairs = list(_pair_by_number(recorded[key], made[key], before.calls))
        else:
            pairs = list(_pair_by_inputs(recorded[key], made[key], terms.tolerance, before.calls))
        matched += [(old, new) for old, new in pairs if old and new]
        # One entry stands for all the calls of a function that have no partner.
        alone = next((old or new for old, new in pairs if not (old and new)), None)
        if alone or before.calls != now.calls:
            example = alone or next(iter(made[key] or recorded[key]), None)
            kind = "new" if now.calls > before.calls else "missing"
            is_reordered = alone and before.calls == now.calls
            number = alone.number if alone and is_reordered else min(before.calls, now.calls) + 1
            detail = f"calls of this function: {before.calls} recorded, {now.calls} in this run"
            rank = position[id(alone)] if alone else float("inf")
            found.append((rank, Divergence(kind, *key, number, example, detail)))
    matched.sort(key=lambda pair: position[id(pair[0])])
    found += [(position[id(old)], entry) for old, entry in _Judge(comparison).of(matched)]
    comparison.divergences = [entry for _, entry in sorted(found, key=lambda pair: pair[0])]

    for name in baseline.traced:
        comparison.unjudged[name] = (
            "it was called under a transformation that shows no values, such as jax.vjp"
            if baseline.has_outer_calls
            else "this baseline is too old to hold calls under jit or grad, so record it again"
        )
    if not (comparison.compared or comparison.unjudged or (comparison.divergences and matched)):
        comparison.problems.append("nothing was compared: no pmap call matched a recorded one")
    if run.calls and run.process_count != baseline.process_count:
        comparison.problems.append(
            f"the baseline had {baseline.process_count} JAX process(es) and this run had "
            f"{run.process_count}"
        )
    return comparison


def _pair_by_number(
    recorded: list[SampledCall], made: list[SampledCall], total: int
) -> Iterator[_Pair]:
    by_number = {call.number: call for call in made}
    yield from ((old, by_number.get(old.number)) for old in recorded)
    yield from ((None, new) for new in made if new.number > total)


def _pair_by_inputs(
    recorded: list[SampledCall], made: list[SampledCall], tolerance: Tolerance, total: int
) -> Iterator[_Pair]:
    """Pair calls that agree, then those whose inputs do, then by number, then as they came."""
    tests = (
        lambda old, new: agree(old.inputs + old.outputs, new.inputs + new.outputs, tolerance),
        lambda old, new: agree(old.inputs, new.inputs, tolerance),
        lambda old, new: old.number == new.number,
        lambda old, new: True,
    )
    spare = list(made)
    for matches in tests:
        waiting, recorded = recorded, []
        for old in waiting:
            index = next((i for i, new in enumerate(spare) if matches(old, new)), None)
            if index is None:
                recorded.append(old)
            else:
                yield old, spare.pop(index)
    yield from ((old, None) for old in recorded)
    yield from ((None, new) for new in spare if new.number > total)


class _Judge:
    """Decides about each pair of calls, and notes in `comparison` what it could not decide."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._tolerance = comparison, comparison.terms.tolerance
        self._positions = {}
        self._swamped: Counter[FunctionKey] = Counter()  # calls
        # Rows that the baseline has apart in any call are equal in the others only by chance.
        self._ever_unequal: dict[FunctionKey, set[str]] = defaultdict(set)
        for key, calls in comparison.baseline.by_function().items():
            for position, call in enumerate(calls):
                self._positions[id(call)] = position
                nodes = call.inputs + call.outputs
                unequal = (x.path for x in nodes if x.array and not x.array.equal_rows)
                self._ever_unequal[key].update(unequal)

    def of(
        self, pairs: list[tuple[SampledCall, SampledCall]]
    ) -> Iterator[tuple[SampledCall, Divergence]]:
        comparison, steps = self._comparison, []
        for old, new in pairs:
            if not old.error and not new.error:
                steps.append(self._step(old, new))
            elif not (old.error and new.error):  # JAX renames its exceptions, so any type will do
                was, now = (f"raised {x.error}" if x.error else "returned" for x in (old, new))
                detail = f"the recorded call {was}, and this one {now}"
                yield old, Divergence("different", *old.key, old.number, new, detail)
        drift = Drift(steps, comparison.baseline.has_outer_calls)
        for step in steps:
            if divergence := self._judge(step, drift):
                yield step.old, divergence
        for key, swamped in self._swamped.items():
            if swamped > comparison.judged[key]:
                reason = f"rounding alone swamps its results in {swamped} of the sampled calls"
                comparison.unjudged.setdefault(key[1], reason)

    def _check(self, old: SampledCall, new: SampledCall) -> tuple[Exchange, Repeat] | None:
        """A recorded exchange, and what the function returns today for the same inputs."""
        position = self._positions[id(old)]
        for check in new.checks:
            reference = old.stand_ins if check.on_stand_ins else Exchange(old.inputs, old.outputs)
            if check.recorded == position and reference:
                return reference, check
        if are_identical(old.inputs, new.inputs):
            return Exchange(old.inputs, old.outputs), Repeat(position, False, new.outputs, {})
        return None

    def _step(self, old: SampledCall, new: SampledCall) -> Step:
        inputs = list(differences(old.inputs, new.inputs, self._tolerance))
        checked = self._check(old, new)
        results = (
            (checked[0].outputs, checked[1].outputs) if checked else (old.outputs, new.outputs)
        )
        slightly_off = {entry.path for entry in differences(old.inputs, new.inputs, EXACT)}
        slightly_off -= {entry.path for entry in inputs}
        return Step(old, new, inputs, bool(slightly_off) or not agree(*results, EXACT))

    def _judge(self, step: Step, drift: Drift) -> Divergence | None:
        comparison, (old, new, inputs, _) = self._comparison, step
        if drifted := drift.explained(step):
            first, size = comparison.drifted.get(old.function, (old.number, 0.0))
            comparison.drifted[old.function] = first, max(size, *drifted.values())
        inputs = [entry for entry in inputs if entry.path not in drifted]
        if comparison.terms.replay:  # which asks to leave out the code between calls
            inputs = [entry for entry in inputs if entry.kind != "values"]
        inputs = _merged(self._rows_apart(old, old.inputs, new.inputs, {}), inputs)
        live = list(differences(old.outputs, new.outputs, self._tolerance))
        sides = Exchange(old.inputs, old.outputs), Exchange(new.inputs, new.outputs)
        outputs: list[Difference] = []
        is_judged = True
        checked = None if _differ_in_form(inputs) else self._check(old, new)
        if checked:
            outputs, is_judged = self._on_equal_inputs(old, *checked)
            self._swamped[old.key] += not is_judged
            if outputs:
                sides = checked[0], Exchange(checked[0].inputs, checked[1].outputs)
        is_isolated = bool(outputs)
        if not outputs:
            may_drift = drift.is_possible and not inputs
            wrong = [x for x in live if x.kind != "values" or not may_drift or x.path in new.astray]
            outputs = _merged(self._rows_apart(old, old.outputs, new.outputs, {}), wrong)
        if not checked and live and not inputs and not outputs:
            is_judged = False
            if not any(node.kind == LOST for node in old.inputs):  # as only a last call's are
                obstacle = new.obstacle or "it has no partner with the same inputs"
                reason = f"call {old.number} differs after drift, and was not repeated: {obstacle}"
                comparison.unjudged.setdefault(old.function, reason)
        if is_judged and old.outputs and new.outputs:
            comparison.judged[old.key] += 1
            comparison.latest[old.key] = max(old.number, comparison.latest.get(old.key, 0))
        if not inputs and not outputs:
            return None
        return Divergence(
            "different",
            *old.key,
            old.number,
            new,
            inputs=inputs,
            outputs=outputs,
            inputs_drifted=not inputs and not agree(old.inputs, new.inputs, EXACT),
            sides=sides,
            is_isolated=is_isolated,
        )

    def _on_equal_inputs(
        self, call: SampledCall, reference: Exchange, check: Repeat
    ) -> tuple[list[Difference], bool]:
        """The results that differ, and whether the noise left enough of them to judge by."""
        expected, state = reference.outputs, state_of(*reference)
        found = list(differences(expected, check.outputs, self._tolerance, state, check.noise))
        found = _merged(self._rows_apart(call, expected, check.outputs, state), found)
        if found or not check.noise:
            return found, True
        excused = {x.path for x in differences(expected, check.outputs, self._tolerance, state)}
        noisy, share = too_noisy(expected, state, {p: check.noise[p] for p in excused})
        self._comparison.noisy.update((call.function, path) for path in noisy)
        return [], share <= 0.5

    def _rows_apart(
        self, call: SampledCall, old: Nodes, new: Nodes, state: Mapping[str, Node]
    ) -> list[Difference]:
        found = rows_apart(old, new, state) if self._tolerance.atol is None else ()
        return [entry for entry in found if entry.path not in self._ever_unequal[call.key]]


def _differ_in_form(found: list[Difference]) -> bool:
    return any(entry.kind != "values" for entry in found)


def _merged(apart: list[Difference], others: list[Difference]) -> list[Difference]:
    """One entry for each leaf, and the one with figures if there are two."""
    paths = {entry.path for entry in others}
    return others + [entry for entry in apart if entry.path not in paths]
