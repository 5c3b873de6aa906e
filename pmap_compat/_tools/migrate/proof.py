"""Whether the edited program did what the original did: its calls, its output and its files."""

from __future__ import annotations

import dataclasses
import itertools
import math
import pickletools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from pmap_compat._errors import count
from pmap_compat._tools.compare.comparator import NOISE_MARGIN, mismatch, peak, unequal_row
from pmap_compat._tools.compare.model import Tolerance
from pmap_compat._tools.migrate.runs import Result, Run

_TOLERANCE = 1e-4  # a share of each value, and of its array's largest
_NUMBER = re.compile(r"(-?\d+\.?\d*(?:[eE][-+]?\d+)?)")
# What differs between any two runs: dates, times of day, addresses, and rates in progress bars.
_PASSING = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d|\d+[:-]\d\d[:-]\d\d(?:[.,]\d+)?|\d\d:\d\d|0x[0-9a-f]+|(?<![\d.])\d{8,}"
    r"(?:[-_]\d{4,})?|[\d.?]+ ?(?:\w*/s|s/it)\b|/tmp\w{8}"
)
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
    unread_files: list[str] = dataclasses.field(
        default_factory=list
    )  # of which only the size agrees
    unsteady: set[int | str] = dataclasses.field(default_factory=set)  # lines and files left out


def prove(old: Run, new: Run, unsteady: Collection[int | str] = ()) -> Proof:
    proof = Proof(unsteady=set(unsteady))
    if failure := new.failure:
        ending = "\n".join(new.log.rstrip().splitlines()[-_LOG_LINES:])
        proof.problem, proof.has_crashed = f"{failure}:\n{ending}", True
    elif not new.is_intact:
        proof.problem, proof.has_crashed = f"it could not be watched:\n{new.log}", True
    else:
        others = (text for where, text in _differences(old, new, proof) if where not in unsteady)
        proof.problem = next(itertools.chain(_of_calls(old, new, proof), others), None)
    return proof


def unsteady_parts(first: Run, second: Run) -> set[int | str] | None:
    """The lines and files in which two runs of one program differ; None if their calls do."""
    if second.failure or next(_of_calls(first, second, Proof()), None):
        return None
    return {where for where, _ in _differences(first, second, Proof())}


def _of_calls(old: Run, new: Run, proof: Proof) -> Iterator[str]:
    for key in dict.fromkeys([*old.calls, *new.calls]):
        expected, actual, name = old.calls.get(key, []), new.calls.get(key, []), key[1]
        for number, pair in enumerate(zip(expected, actual), 1):
            if difference := _of_result(*pair):
                yield f"in call {number} of {name}, result{difference}"
        if len(expected) != len(actual):
            yield f"{name} had {count(len(actual), 'call')}, not {len(expected)}"
        proof.calls += len(expected)
        proof.noisy_calls += sum(any(x.noise for x in result.values()) for result in actual)


def _of_result(old: Result, new: Result) -> str | None:
    if list(old) != list(new):
        return " has another structure"
    for path, (dtype, shape, _, rows) in old.items():
        new_dtype, new_shape, noise, values = new[path]
        if new_dtype != dtype or new_shape not in (shape, shape[1:]):
            return f"{path} is {new_dtype}{list(new_shape)}, not {dtype}{list(shape)}"
        if new_shape != shape and unequal_row(rows):
            return f"{path} lost its axis, but its rows differ"
        if found := difference(rows, np.broadcast_to(values, rows.shape), dtype, noise):
            return f"{path} differs: {found}"
    return None


def difference(
    old: np.ndarray, new: np.ndarray, dtype: str | None = None, noise: float = 0.0
) -> str | None:
    if noise and old.dtype.kind not in "fc":  # Rounding alone changes these, as it may a choice.
        return None
    share = max(_TOLERANCE, 1e-2 * (dtype in ("bfloat16", "float16")))
    tolerance = Tolerance(share, share * peak(old) + NOISE_MARGIN * noise)
    found = mismatch(old, new, tolerance, dtype=dtype)
    return str(found) if found else None


def has_only_nan(results: list[Result]) -> bool:
    """Such results would agree with any others."""
    arrays = [
        x for result in results for *_, x in result.values() if x.dtype.kind in "fc" and x.size
    ]
    return bool(arrays) and all(np.isnan(x).all() for x in arrays)


def _differences(old: Run, new: Run, proof: Proof) -> Iterator[tuple[int | str, str]]:
    """Each with the number of its line, or the name of its file."""
    proof.lines = len(old.printed.splitlines())
    yield from (
        (n, f"it printed {b!r}, not {a!r}") for n, a, b in _of_text(old.printed, new.printed)
    )
    before, after = (
        {_PASSING.sub("*", name): path for name, path in sorted(run.saved.items())}
        for run in (old, new)
    )
    has_new_names = bool(after.keys() - before.keys())  # such as random ones
    for name, path in before.items():
        is_same = (
            _same_file(path, after[name], name)
            if name in after
            else None
            if has_new_names
            else False
        )
        if is_same is None:
            proof.unread_files.append(name)
        elif is_same:
            proof.files += 1
        else:
            yield name, f"it saved {'other contents in' if name in after else 'no'} {name}"


def _of_text(old: str, new: str) -> Iterator[tuple[int, str | None, str | None]]:
    before, after = old.splitlines(), new.splitlines()
    # Devices print side by side, in any order.
    if len(before) != len(after) or not all(map(_same_line, sorted(before), sorted(after))):
        for number, (one, other) in enumerate(itertools.zip_longest(before, after)):
            if one is None or other is None or not _same_line(one, other):
                yield number, one, other


def _same_line(old: str, new: str) -> bool:
    one, other = (_NUMBER.split(_PASSING.sub("*", line)) for line in (old, new))
    words = [["".join(word.split()) for word in parts[::2]] for parts in (one, other)]
    return old == new or (words[0] == words[1] and all(map(_same_number, one[1::2], other[1::2])))


def _same_number(old: str, new: str) -> bool:
    """Rounding may move the last digit that is printed."""
    if old.lstrip("-").isdecimal() or new.lstrip("-").isdecimal():
        return old == new
    units = []
    for text in (old, new):
        digits, _, exponent = text.lower().partition("e")
        units.append(10.0 ** min(int(exponent or 0) - len(digits.partition(".")[2]), 300))
    return math.isclose(
        float(old), float(new), rel_tol=_TOLERANCE, abs_tol=max(1.01 * min(units), 1e-6)
    )


def _same_file(old: Path, new: Path, name: str) -> bool | None:
    """None if they are of one size, in a format that is not read here."""
    before, after = old.read_bytes(), new.read_bytes()
    if before == after:
        return True
    try:
        if name.endswith((".npy", ".npz")):
            return _same_arrays(*map(_numpy_arrays, (old, new)))
        if before.startswith(b"\x80"):
            return _same_pickles(before, after)
        return next(_of_text(before.decode(), after.decode()), None) is None
    except ValueError:  # It is not what it seemed to be.
        return None if math.isclose(len(before), len(after), rel_tol=0.02, abs_tol=64) else False


def _numpy_arrays(path: Path) -> list[np.ndarray]:
    loaded = np.load(path)
    return [loaded] if isinstance(loaded, np.ndarray) else [loaded[key] for key in sorted(loaded)]


def _same_arrays(old: list[np.ndarray], new: list[np.ndarray]) -> bool:
    if [(x.shape, x.dtype) for x in old] != [(x.shape, x.dtype) for x in new]:
        return False
    return all(
        np.array_equal(a, b) or (a.dtype.kind in "fc" and not difference(a, b))
        for a, b in zip(old, new)
    )


def _same_pickles(old: bytes, new: bytes) -> bool:
    """Without running them. An array is a string of bytes there, whose type is tried out."""

    def is_close(one: object, other: object) -> bool:
        if isinstance(one, float) and isinstance(other, float):
            return not difference(np.array(one), np.array(other))
        if isinstance(one, str) and isinstance(other, str):
            return _same_line(one, other)
        if isinstance(one, bytes) and isinstance(other, bytes) and len(one) == len(other):
            types = [dtype for dtype in ("f4", "f8") if len(one) % int(dtype[1]) == 0]
            pairs = ((np.frombuffer(one, dtype), np.frombuffer(other, dtype)) for dtype in types)
            return one == other or any(not difference(*pair) for pair in pairs)
        return one == other

    before, after = list(_pickled_values(old)), list(_pickled_values(new))
    return len(before) == len(after) and all(map(is_close, before, after))


def _pickled_values(data: bytes) -> Iterator[object]:
    """Its numbers, bytes and strings. Equal strings may be stored once or each time."""
    strings = set()
    for operation, value, _ in pickletools.genops(data):
        is_reference = operation.name.endswith(("PUT", "GET", "FRAME"))
        if value is not None and not is_reference and not (type(value) is str and value in strings):
            strings.add(value if type(value) is str else None)
            yield bytes(value) if isinstance(value, bytearray) else value
