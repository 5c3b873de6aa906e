"""Compare the nodes of two pytrees: structure, shape, dtype and values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pmap_compat._tools.compare.model import Array, Node, Summary, Tolerance
from pmap_compat._tools.compare.summary import BLOCK_COLUMNS, block_length, sample_positions

# Errors within tolerance, summed under random signs, pass this many times their norm with a
# probability below 1e-10 (Hoeffding's inequality).
_SUM_MARGIN = 7.0
# The share of an array's largest value that another order of operations may well move.
_ROUNDING = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2, "float64": 1e-10}


@dataclass(frozen=True)
class Difference:
    path: str
    kind: str  # "structure", "shape", "dtype" or "values"
    detail: str
    largest_error: float | None = None
    may_be_rounding: bool = False

    def __str__(self) -> str:
        return f"{self.path}: {self.detail}"


def differences(
    expected: Sequence[Node], actual: Sequence[Node], tolerance: Tolerance
) -> Iterator[Difference]:
    unmatched = {node.path: node for node in actual}
    if [node.path for node in expected] != list(unmatched) and (
        {node.path for node in expected} == set(unmatched)
    ):
        yield Difference(expected[0].path, "structure", "the same leaves in another order")
    for old in expected:
        new = unmatched.pop(old.path, None)
        if new is None:
            yield Difference(old.path, "structure", f"expected {_title(old)}, got nothing")
        elif difference := _compare_nodes(old, new, tolerance):
            yield difference
    for new in unmatched.values():
        yield Difference(new.path, "structure", f"expected nothing, got {_title(new)}")


def agree(expected: Sequence[Node], actual: Sequence[Node], tolerance: Tolerance) -> bool:
    return next(differences(expected, actual, tolerance), None) is None


def _title(node: Node) -> str:
    return node.kind if node.array is None else f"{node.kind}{list(node.array.shape)}"


def _compare_nodes(old: Node, new: Node, tolerance: Tolerance) -> Difference | None:
    mismatch = f"expected {_title(old)}, got {_title(new)}"
    if old.array is None or new.array is None:
        return None if old == new else Difference(old.path, "structure", mismatch)
    if old.array.shape != new.array.shape:
        return Difference(old.path, "shape", mismatch)
    if (old.kind, old.array.storage) != (new.kind, new.array.storage):
        return Difference(old.path, "dtype", mismatch)
    if (old.array.summary is None) != (new.array.summary is None):
        return Difference(old.path, "structure", "stored whole in only one of the two runs")
    with np.errstate(all="ignore"):
        found = _compare_values(old.path, old.array, new.array, tolerance)
    if found and found.largest_error is not None and np.dtype(old.array.storage).kind in "fc":
        summary = old.array.summary
        peak = _peak(elements(old.array) if summary is None else _blocks(summary)[:, 0])
        limit = _ROUNDING.get(old.kind, _ROUNDING["float32"]) * peak
        return replace(found, may_be_rounding=found.largest_error <= limit)
    return found


def _compare_values(path: str, old: Array, new: Array, tolerance: Tolerance) -> Difference | None:
    expected, actual = elements(old), elements(new)
    if old.summary is None or new.summary is None:
        atol = tolerance.absolute(_peak(expected))
        return _compare_elements(path, old, expected, actual, tolerance.relative(), atol)
    atol = tolerance.absolute(_peak(_blocks(old.summary)[:, 0]))
    if sampled := _compare_elements(path, old, expected, actual, tolerance.relative(), atol):
        return sampled
    if old.summary.nonfinite != new.summary.nonfinite:
        return Difference(path, "values", "NaN or infinities are in other places")
    if old.summary.digest == new.summary.digest:
        return None
    if not old.summary.blocks or tolerance.relative() == atol == 0:
        return Difference(path, "values", "elements outside the stored sample differ")
    return _compare_blocks(path, old, old.summary, new.summary, tolerance.relative(), atol)


def elements(array: Array) -> np.ndarray:
    return np.tile(np.frombuffer(array.data, array.storage), array.copies)


def _blocks(summary: Summary) -> np.ndarray:
    return np.frombuffer(summary.blocks, "<f8").reshape(-1, BLOCK_COLUMNS)


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _same(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return (old == new) | (np.isnan(old) & np.isnan(new))


def _compare_elements(
    path: str, array: Array, expected: np.ndarray, actual: np.ndarray, rtol: float, atol: float
) -> Difference | None:
    wrong = np.flatnonzero(expected != actual)
    old, new = expected[wrong], actual[wrong]
    if expected.dtype.kind in "fc":
        wide = np.result_type(old, np.float64)
        errors = np.abs(new.astype(wide) - old)
        close = np.isfinite(errors) & (errors <= atol + rtol * np.abs(old.astype(wide)))
        beyond = ~(close | (_same(old.real, new.real) & _same(old.imag, new.imag)))
        wrong, errors = wrong[beyond], errors[beyond]
    else:  # counts, labels and keys are equal or they are not
        errors = np.abs(new.astype(object) - old.astype(object)).astype(float)
    if not wrong.size:
        return None
    largest = int(np.argmax(errors))  # NaN ranks first
    error, worst = float(errors[largest]), int(wrong[largest])
    size = math.prod(array.shape)
    position = worst if array.summary is None else int(sample_positions(size)[worst])
    index = [int(i) for i in np.unravel_index(position, array.shape)]
    detail = (
        f"largest error {error:.6g} at {index} (expected {expected[worst]!s}, got "
        f"{actual[worst]!s}); {wrong.size} of {expected.size} "
        f"{'' if array.summary is None else 'sampled '}elements differ"
    )
    return Difference(path, "values", detail, error)


def _compare_blocks(
    path: str, array: Array, old: Summary, new: Summary, rtol: float, atol: float
) -> Difference | None:
    size = math.prod(array.shape)
    length = block_length(size)
    expected, actual = _blocks(old), _blocks(new)
    norms = expected[:, 1]
    rounding = 1e-14 * norms  # the sums themselves are not exact
    allowed = _SUM_MARGIN * (atol * math.sqrt(length) + rtol * norms) + rounding
    errors = np.abs(actual[:, 2:] - expected[:, 2:]).max(axis=1)
    wrong = np.flatnonzero(~(np.isfinite(allowed) & (errors <= allowed)))
    if not wrong.size:
        return None
    worst = int(wrong[np.argmax(errors[wrong])])
    first, last = worst * length, min(size, (worst + 1) * length) - 1
    detail = (
        f"weighted sums differ in {wrong.size} of {len(norms)} blocks; largest error "
        f"{errors[worst]:.6g}, among flat elements {first} to {last}"
    )
    return Difference(path, "values", detail, float(errors[worst]))
