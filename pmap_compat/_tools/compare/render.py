"""Say what a recording holds and what a comparison found, as text and as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from pmap_compat._errors import count
from pmap_compat._tools.compare import advice
from pmap_compat._tools.compare.comparison import Comparison, Divergence
from pmap_compat._tools.compare.model import Recording
from pmap_compat._tools.compare.values import Difference
from pmap_compat._tools.files import printable

_MOST_LISTED = 5

_CONSEQUENCES = {
    "jax_enable_x64": "changes default dtypes and rounding",
    "jax_threefry_partitionable": (
        "changes every random number; the default became True in JAX 0.5, so set "
        "JAX_THREEFRY_PARTITIONABLE to the same value in both runs"
    ),
    "jax_default_prng_impl": "changes every random number",
    "jax_random_seed_offset": "changes every random number",
    "jax_default_matmul_precision": "changes the rounding of matrix products",
    "jax_disable_jit": "changes rounding",
    "device kind": "changes rounding",
    "device count": "changes shapes and the results of collectives",
}


def comparison_text(comparison: Comparison) -> str:
    return "\n".join(map(printable, _comparison_lines(comparison)))


def comparison_json(comparison: Comparison) -> str:
    report = {
        "version": 1,
        "agrees": comparison.agrees,
        "calls_compared": comparison.compared,
        "rtol": comparison.tolerance.relative(),
        "atol": comparison.tolerance.atol,
        "divergences": [_divergence_fields(entry) for entry in comparison.divergences],
        "problems": comparison.problems,
        "environment": [
            {"name": name, "recorded": old, "now": new, "effect": _CONSEQUENCES.get(name)}
            for name, old, new in _environment_changes(comparison)
        ],
        "left_out": omissions(comparison.baseline) + comparison.run.notes,
        "passing_tolerance": comparison.passing,
        "written_for": advice.version_to_suggest(comparison),
        "moved": _moved(comparison),
    }
    return json.dumps(report, indent=2)


def omissions(recording: Recording) -> list[str]:
    """What a recording does not hold in full."""
    notes = []
    total = sum(total.calls for total in recording.totals.values())
    if later := total - len(recording.calls):
        notes.append(
            f"{count(later, 'later call')}: only counted, after the first "
            f"{recording.limits.calls} of each function"
        )
    arrays = [node.array for call in recording.calls for node in (*call.inputs, *call.outputs)]
    if large := sum(array is not None and array.summary is not None for array in arrays):
        notes.append(
            f"{count(large, 'array')} of more than {recording.limits.elements} elements: kept as "
            "a sample, digests and weighted sums"
        )
    if recording.traced:
        names = printable(", ".join(recording.traced))
        notes.append(f"calls under jit, grad or another transformation, of {names}")
    return notes


def difference_lines(found: Sequence[Difference]) -> Iterator[str]:
    yield from map(str, found[:_MOST_LISTED])
    if len(found) > _MOST_LISTED:
        yield f"... and {len(found) - _MOST_LISTED} more"


def _comparison_lines(comparison: Comparison) -> Iterator[str]:
    clustered = comparison.baseline.process_count > 1
    if comparison.divergences:
        first, *later = comparison.divergences
        yield f"First divergence: {_heading(first, clustered)}"
        yield from (f"  {line}" for line in _explanation(first, comparison))
        if later:
            yield f"Then {count(len(later), 'more divergence')}:"
            yield from (f"  {_heading(entry, clustered)}" for entry in later[:_MOST_LISTED])
    for problem in comparison.problems:
        yield f"Failed: {problem}."
    for name, old, new in _environment_changes(comparison):
        effect = f" ({_CONSEQUENCES[name]})" if name in _CONSEQUENCES else ""
        yield f"Changed since the recording: {name}, {old or 'unset'} -> {new or 'unset'}{effect}"
    yield from advice.remedies(comparison)
    if moved := _moved(comparison):
        yield f"Followed to jit or shard_map: {', '.join(moved)}"
    for note in omissions(comparison.baseline) + comparison.run.notes:
        yield f"Left out: {note}"
    verdict = "agrees with" if comparison.agrees else "DIFFERS from"
    yield f"The run {verdict} the baseline: {count(comparison.compared, 'call')} compared."


def _heading(entry: Divergence, clustered: bool) -> str:
    place = f" ({entry.call.definition})" if entry.call else ""
    process = f" in process {entry.process}" if clustered else ""
    outcome = {"different": "differs", "missing": "never came", "new": "is new"}[entry.kind]
    return f"{entry.function}{place}, call {entry.number}{process} {outcome}"


def _moved(comparison: Comparison) -> list[str]:
    return sorted({call.function for call in comparison.run.calls if call.moved})


def _explanation(entry: Divergence, comparison: Comparison) -> Iterator[str]:
    if entry.call:
        yield f"called at {entry.call.site}"
    if entry.detail:
        yield entry.detail
        if entry.kind == "missing":
            yield advice.about_missing(entry, comparison)
        return
    yield from difference_lines(entry.outputs)
    if entry.inputs:
        yield "The inputs already differed, so the cause lies before this call:"
        yield from (f"  {line}" for line in difference_lines(entry.inputs))
    else:
        yield from advice.about_outputs(entry)


def _environment_changes(comparison: Comparison) -> list[tuple[str, Any, Any]]:
    before, now = comparison.baseline.environment, comparison.run.environment
    return [(key, before[key], now[key]) for key in now if before.get(key, now[key]) != now[key]]


def _divergence_fields(entry: Divergence) -> dict[str, Any]:
    return {
        "kind": entry.kind,
        "function": entry.function,
        "call": entry.number,
        "process": entry.process,
        "defined_at": entry.call and entry.call.definition,
        "called_at": entry.call and entry.call.site,
        "detail": entry.detail,
        "inputs_differed": bool(entry.inputs),
        "inputs_drifted": bool(entry.drift),
        "inputs": [_difference_fields(difference) for difference in entry.inputs],
        "outputs": [_difference_fields(difference) for difference in entry.outputs],
    }


def _difference_fields(difference: Difference) -> dict[str, Any]:
    error = difference.largest_error
    finite = error is not None and math.isfinite(error)  # JSON has no NaN
    return vars(difference) | {"largest_error": error if finite else None}
