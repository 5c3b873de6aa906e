"""Match the calls of a run with those of a baseline, and list where the two diverge."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pmap_compat._tools.compare.alignment import align
from pmap_compat._tools.compare.model import Call, Recording, Tolerance, Total
from pmap_compat._tools.compare.values import Difference, agree, differences

_NO_CALLS = Total(0, ordered=True)
_LADDER = [float(f"{digit}e{power}") for power in range(-12, 0) for digit in (1, 2, 5)]

_Pair = tuple[Call | None, Call | None]


@dataclass(frozen=True)
class Divergence:
    kind: str  # "different", "missing" or "new"
    process: int
    function: str
    number: int
    call: Call | None  # for its place in the source; None if neither run stored one
    detail: str = ""
    inputs: list[Difference] = field(default_factory=list)
    outputs: list[Difference] = field(default_factory=list)
    drift: list[Difference] = field(default_factory=list)  # of inputs that agree, but not exactly


@dataclass(frozen=True)
class Comparison:
    baseline: Recording
    run: Recording
    tolerance: Tolerance
    compared: int  # pairs of calls that both returned
    divergences: list[Divergence]  # the earliest first
    problems: list[str]  # reasons to fail that belong to no call
    passing: float | None = None  # as both tolerances, the least round value that would agree
    written_for: str | None = None  # as the run was given it

    @property
    def agrees(self) -> bool:
        return not self.divergences and not self.problems


def part_for(parts: Sequence[Recording], run: Recording) -> Recording:
    """What this launcher has to reproduce of a baseline that several hosts may have written."""
    ours = [part for part in parts if set(part.processes) & set(run.processes or [0])]
    if not ours:
        return Recording(run.limits, process_count=run.process_count)
    return Recording(
        ours[0].limits,
        ours[0].label,
        ours[0].environment,
        ours[0].process_count,
        totals={key: total for part in ours for key, total in part.totals.items()},
        calls=[call for part in ours for call in part.calls],
        traced=sorted({name for part in ours for name in part.traced}),
        has_static_fields=all(part.has_static_fields for part in ours),
    )


def compare(
    baseline: Recording,
    run: Recording,
    tolerance: Tolerance,
    ignore: Sequence[str] = (),
    written_for: str | None = None,
) -> Comparison:
    baseline, run = align(baseline, run, ignore)
    found = replace(_compare(baseline, run, tolerance), written_for=written_for)
    leaves = [leaf for entry in found.divergences for leaf in entry.inputs + entry.outputs]
    if found.problems or not leaves or any(leaf.kind != "values" for leaf in leaves):
        return found
    ladder = [
        value for value in _LADDER if value >= max(tolerance.relative(), tolerance.absolute(1))
    ]
    step = bisect.bisect_left(
        ladder, True, key=lambda value: _compare(baseline, run, Tolerance(value, value)).agrees
    )
    return replace(found, passing=ladder[step] if step < len(ladder) else None)


def _compare(baseline: Recording, run: Recording, tolerance: Tolerance) -> Comparison:
    recorded, made = _by_function(baseline), _by_function(run)
    # Both runs store the same calls until they diverge, so their positions can be compared. A new
    # call goes before the recorded one that it displaced.
    position = {id(call): i - 0.5 for i, call in enumerate(run.calls)}
    position |= {id(call): i for i, call in enumerate(baseline.calls)}
    found: list[tuple[float, Divergence]] = []
    compared = 0
    for key in sorted(baseline.totals.keys() | run.totals.keys()):
        before, now = baseline.totals.get(key, _NO_CALLS), run.totals.get(key, _NO_CALLS)
        if before.ordered and now.ordered:
            pairs = list(_pair_by_number(recorded[key], made[key], before.calls))
        else:
            pairs = list(_pair_by_inputs(recorded[key], made[key], tolerance, before.calls))
        for old, new in pairs:
            if old and new:
                compared += bool(old.outputs and new.outputs)
                if divergence := _compare_calls(old, new, tolerance):
                    found.append((position[id(old)], divergence))
        # One entry stands for all the calls of a function that have no partner.
        alone = next((old or new for old, new in pairs if not (old and new)), None)
        if alone or before.calls != now.calls:
            example = alone or next(iter(made[key] or recorded[key]), None)
            number = alone.number if alone else min(before.calls, now.calls) + 1
            kind = "new" if now.calls > before.calls else "missing"
            detail = f"calls of this function: {before.calls} recorded, {now.calls} in this run"
            rank = position[id(alone)] if alone else float("inf")
            found.append((rank, Divergence(kind, *key, number, example, detail)))
    found.sort(key=lambda entry: entry[0])

    problems = []
    if not compared:
        problems.append("nothing was compared: no top-level pmap call matched a recorded one")
    if run.calls and run.process_count != baseline.process_count:
        problems.append(
            f"the baseline had {baseline.process_count} JAX process(es) and this run had "
            f"{run.process_count}"
        )
    return Comparison(baseline, run, tolerance, compared, [d for _, d in found], problems)


def _by_function(recording: Recording) -> dict[tuple[int, str], list[Call]]:
    groups = defaultdict(list)
    for call in recording.calls:
        groups[call.key].append(call)
    return groups


def _pair_by_number(recorded: list[Call], made: list[Call], total: int) -> Iterator[_Pair]:
    by_number = {call.number: call for call in made}
    yield from ((old, by_number.get(old.number)) for old in recorded)
    yield from ((None, new) for new in made if new.number > total)


def _pair_by_inputs(
    recorded: list[Call], made: list[Call], tolerance: Tolerance, total: int
) -> Iterator[_Pair]:
    """Pair calls that agree, then those whose inputs do, then the rest as they came."""
    tests = (
        lambda old, new: _compare_calls(old, new, tolerance) is None,
        lambda old, new: agree(old.inputs, new.inputs, tolerance),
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


def _compare_calls(old: Call, new: Call, tolerance: Tolerance) -> Divergence | None:
    if old.error and new.error:  # JAX renames its exceptions, so their types are not held
        return None
    if old.error or new.error:
        was, now = (f"raised {call.error}" if call.error else "returned" for call in (old, new))
        detail = f"the recorded call {was}, and this one {now}"
        return Divergence("different", *old.key, old.number, new, detail)
    inputs = list(differences(old.inputs, new.inputs, tolerance))
    outputs = list(differences(old.outputs, new.outputs, tolerance))
    if not inputs and not outputs:
        return None
    drift = [] if inputs else list(differences(old.inputs, new.inputs, Tolerance(0, 0)))
    return Divergence("different", *old.key, old.number, new, "", inputs, outputs, drift)
