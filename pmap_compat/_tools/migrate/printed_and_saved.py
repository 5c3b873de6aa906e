"""Whether two runs printed the same lines, and saved the same files, but for rounding."""

from __future__ import annotations

import io
import itertools
import math
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pmap_compat._tools.compare.comparator import epsilon, mismatch
from pmap_compat._tools.compare.model import DEFAULT_TOLERANCE

_NUMBER = re.compile(r"(-?\d+\.?\d*(?:[eE][-+]?\d+)?)")
# What differs between any two runs: dates, times of day, addresses, and rates in progress bars.
_PASSING = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d|\d+[:-]\d\d[:-]\d\d(?:[.,]\d+)?|\d\d:\d\d|0x[0-9a-f]+|(?<![\d.])\d{8,}"
    r"(?:[-_]\d{4,})?|[\d.?]+ ?(?:\w*/s|s/it)\b|/tmp\w{8}"
)


def steady(text: str) -> str:
    return _PASSING.sub("*", text)


def differing_lines(old: str, new: str) -> Iterator[tuple[int, str | None, str | None]]:
    before, after = old.splitlines(), new.splitlines()
    # Devices print side by side, in any order.
    if len(before) != len(after) or not all(map(_is_same_line, sorted(before), sorted(after))):
        for number, (one, other) in enumerate(itertools.zip_longest(before, after)):
            if one is None or other is None or not _is_same_line(one, other):
                yield number, one, other


def is_same_file(old: Path, new: Path, name: str) -> bool | None:
    """None if they are of one size, in a format that is not read here."""
    before, after = old.read_bytes(), new.read_bytes()
    if before == after:
        return True
    try:
        if name.endswith((".npy", ".npz")):
            return _are_same(_numpy_values(old), _numpy_values(new))
        if before.startswith(pickle.PROTO):
            return _are_same(_pickled_values(before), _pickled_values(after))
        return next(differing_lines(before.decode(), after.decode()), None) is None
    except Exception:  # It is not what it seemed to be, and a pickle can raise anything.
        return None if math.isclose(len(before), len(after), rel_tol=0.02, abs_tol=64) else False


def _is_same_line(old: str, new: str) -> bool:
    if old == new:
        return True
    one, other = (_NUMBER.split(steady(line)) for line in (old, new))
    words = [["".join(word.split()) for word in parts[::2]] for parts in (one, other)]
    return words[0] == words[1] and all(map(_is_same_number, one[1::2], other[1::2]))


def _is_same_number(old: str, new: str) -> bool:
    """Rounding may move the last digit that is printed."""
    if old.lstrip("-").isdecimal() or new.lstrip("-").isdecimal():
        return old == new
    units = []
    for text in (old, new):
        digits, _, exponent = text.lower().partition("e")
        units.append(10.0 ** min(int(exponent or 0) - len(digits.partition(".")[2]), 300))
    last_digit = max(1.01 * min(units), 1e-6)
    return math.isclose(float(old), float(new), rel_tol=DEFAULT_TOLERANCE, abs_tol=last_digit)


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(_is_same_value, old, new))


def _is_same_value(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, str):
        return _is_same_line(old, new)
    if not isinstance(old, (float, np.ndarray)):
        return bool(old == new)
    old, new = np.asarray(old), np.asarray(new)
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    return mismatch(old, new) is None if epsilon(old.dtype.name) else np.array_equal(old, new)


def _numpy_values(path: Path) -> list[Any]:
    loaded = np.load(path)
    if isinstance(loaded, np.ndarray):
        return [loaded]
    return list(_values([(name, loaded[name]) for name in sorted(loaded)]))


class _Opaque(list[Any]):
    """Stands for an object of a pickle, and lists all that it was built from."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> _Opaque:
        self = super().__new__(cls)
        self.extend([cls, args, kwargs])
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass  # A list's own would empty it.

    def __call__(self, *args: Any) -> _Opaque:  # It may be a method.
        return _Opaque(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.append((key, value))


class _Unpickler(pickle.Unpickler):
    """Runs none of the program's code, which the launcher could not even import."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in (("numpy", "dtype"), ("_codecs", "encode")) or module == "ml_dtypes":
            return super().find_class(module, name)
        return type(name, (_Opaque,), {})


def _pickled_values(data: bytes) -> list[Any]:
    file, values = io.BytesIO(data), list[Any]()
    while file.tell() < len(data):  # A program may dump several times into one file.
        values += _values(_Unpickler(file).load())
    return values


def _values(value: Any, holders: frozenset[int] = frozenset()) -> Iterator[Any]:
    """The numbers, arrays and texts in a value, and the sizes of its containers."""
    if id(value) in holders:
        return
    if isinstance(value, (set, frozenset)):
        value = sorted(map(repr, value))
    if not isinstance(value, (list, tuple, dict)):
        yield value.__name__ if isinstance(value, type) else value
        return
    items = list(value.items() if isinstance(value, dict) else value)
    yield len(items)
    dtypes = [item for item in items if isinstance(item, np.dtype)]
    for item in items:
        if dtypes and isinstance(item, (bytes, bytearray)):  # as NumPy and JAX pickle an array
            yield np.frombuffer(item, dtypes[0])
        else:
            yield from _values(item, holders | {id(value)})
