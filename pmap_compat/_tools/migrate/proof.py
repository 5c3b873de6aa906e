"""Whether the edited program did what the original did: its calls, its output and its files."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from pmap_compat._errors import count
from pmap_compat._tools.compare.comparator import mismatch
from pmap_compat._tools.migrate.printed_and_saved import differing_lines, is_same_file, steady
from pmap_compat._tools.migrate.runner import Kept, Result, Run

_LOG_LINES = 12


@dataclasses.dataclass
class Proof:
    """What was held against the original, and the first thing that did not agree."""

    problem: str | None = None
    has_crashed: bool = False
    calls: int = 0
    noisy_calls: int = 0  # which agreed only within their measured rounding noise
    lines: int = 0
    files: int = 0
    unread_files: list[str] = dataclasses.field(default_factory=list)  # only their size agrees
    unsteady: set[int | str] = dataclasses.field(default_factory=set)  # lines and files left out


def prove(old: Run, new: Run, unsteady: Collection[int | str] = ()) -> Proof:
    proof = Proof(unsteady=set(unsteady))
    if failure := new.failure:
        ending = "\n".join(new.log.rstrip().splitlines()[-_LOG_LINES:])
        proof.problem, proof.has_crashed = f"{failure}:\n{ending}", True
    elif not new.is_intact:
        proof.problem, proof.has_crashed = f"it could not be watched:\n{new.log}", True
    else:
        others = (text for where, text in _of_outputs(old, new, proof) if where not in unsteady)
        proof.problem = next(itertools.chain(_of_calls(old, new, proof), others), None)
    return proof


def unsteady_parts(first: Run, second: Run) -> set[int | str] | None:
    """The lines and files in which two runs of one program differ; None if their calls do."""
    if second.failure or next(_of_calls(first, second, Proof()), None):
        return None
    return {where for where, _ in _of_outputs(first, second, Proof())}


def _of_calls(old: Run, new: Run, proof: Proof) -> Iterator[str]:
    for key in dict.fromkeys([*old.calls, *new.calls]):
        expected, actual, name = old.calls.get(key, []), new.calls.get(key, []), key[1]
        for number, pair in enumerate(zip(expected, actual), 1):
            if difference := _of_result(*pair):
                yield f"in call {number} of {name}, result{difference}"
        if len(expected) != len(actual):
            yield f"{name} had {count(len(actual), 'call')}, not {len(expected)}"
        proof.calls += len(expected)
        proof.noisy_calls += sum(map(_needed_noise, actual))


def _needed_noise(result: Result) -> bool:
    return any(leaf.judged and leaf.judged.needed_noise for leaf in result.values())


def _of_result(old: Result, new: Result) -> str | None:
    if list(old) != list(new):
        return " has another structure"
    return next((f"{path} {x}" for path in old if (x := _of_leaf(old[path], new[path]))), None)


def _of_leaf(old: Kept, new: Kept) -> str | None:
    if new.dtype != old.dtype or new.shape not in (old.shape, old.shape[1:]):
        return f"is {new.dtype}{list(new.shape)}, not {old.dtype}{list(old.shape)}"
    if new.shape != old.shape and not old.equal_rows:
        return "lost its axis, but its rows differ"
    if new.judged:
        return new.judged.difference and f"differs: {new.judged.difference}"
    rows = np.broadcast_to(new.elements, old.elements.shape)
    found = mismatch(old.elements, rows, dtype=old.dtype)
    return f"differs: {found}" if found else None


def has_only_nan(arrays: Iterable[np.ndarray]) -> bool:
    """Such results would agree with any others."""
    floats = [x for x in arrays if x.dtype.kind in "fc" and x.size]
    return bool(floats) and all(np.isnan(x).all() for x in floats)


def _of_outputs(old: Run, new: Run, proof: Proof) -> Iterator[tuple[int | str, str]]:
    """Each difference, with the number of its line or the name of its file."""
    proof.lines = len(old.printed.splitlines())
    for number, expected, actual in differing_lines(old.printed, new.printed):
        yield number, f"it printed {actual!r}, not {expected!r}"
    before, after = (
        {steady(name): path for name, path in sorted(run.saved.items())} for run in (old, new)
    )
    has_new_names = bool(after.keys() - before.keys())  # such as random ones
    for name, path in before.items():
        if name not in after and not has_new_names:
            yield name, f"it saved no {name}"
        elif name not in after or (is_same := is_same_file(path, after[name], name)) is None:
            proof.unread_files.append(name)
        elif is_same:
            proof.files += 1
        else:
            yield name, f"it saved other contents in {name}"
