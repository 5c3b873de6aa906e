"""The results of map calls: kept in the first run, and held against those of the edited program.

The two programs round differently, and training amplifies that: Adam turns the rounding in a
gradient that is truly zero into a whole step. So once a call of the edited program agrees, the
program goes on from the original's result, and the next call has the same inputs in both. Where a
result is off, the call is repeated with its inputs moved by one unit in the last place, which shows
how much of that is rounding.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pmap_compat._tools.compare.comparator import TRIALS, nudged, spread, unequal_row
from pmap_compat._tools.migrate.proof import difference
from pmap_compat._tools.migrate.runs import stored_array
from pmap_compat._tools.migrate.watcher import Process
from pmap_compat._tools.trace.reading import is_global, is_key, to_host
from pmap_compat._tools.trace.spool import Spool

# How many elements of a result the launcher compares along each axis: in early calls, and in most
# later ones.
_FINE, _COARSE = 64, 4
_MOST_BYTES = 1 << 30  # of whole results; after that, the edited program goes on from its own

_Values = list[tuple[str, np.ndarray]]  # each leaf's dtype and numbers


class Results:
    def __init__(self, process: Process) -> None:
        self._process, self._attached = process, 0
        self._originals: dict[tuple[str, int], list[np.ndarray]] = {}
        if folder := process.settings["original"]:
            for (kind, _, *fields), data in Spool(folder).entries():
                if kind == "whole" and fields[0] == jax.process_index():
                    self._originals[fields[1], fields[2]] = [
                        stored_array(data, *x) for x in fields[3]
                    ]

    def take(self, name: str, number: int, result: Any, repeat: Callable[[int], Any]) -> Any:
        """Note a result, and return what the program is to get. `repeat(trial)` nudges the call."""
        pairs, structure = jax.tree_util.tree_flatten_with_path(result)
        values = _on_host(result)
        originals = self._originals.get((name, number), [])
        expected: list[Any] = [_like(old, new) for old, (_, new) in zip(originals, values)]
        noise, agrees = [0.0] * len(values), False
        if len(expected) == len(values) and all(x is not None for x in expected):
            noise, agrees = _judged(expected, values, repeat)
        with self._process.lock:
            self._note(
                name, number, [jax.tree_util.keystr(path) for path, _ in pairs], values, noise
            )
        if not agrees:
            return result
        leaves = zip((leaf for _, leaf in pairs), expected, values)
        return structure.unflatten(
            [x if np.array_equal(old, new) else _replaced(x, old) for x, old, (_, new) in leaves]
        )

    def _note(
        self, name: str, number: int, paths: list[str], values: _Values, noise: list[float]
    ) -> None:
        is_early = number <= self._process.settings["calls"] or not number & (number - 1)
        most, leaves = _FINE if is_early else _COARSE, []
        for path, (dtype, whole), own in zip(paths, values, noise):
            kept = whole[tuple(slice(None, None, -(-n // most) or 1) for n in whole.shape)]
            leaves.append([path, dtype, whole.shape, own, self._attach(kept)])
        self._process.add("call", jax.process_index(), name, leaves)
        if self._process.flow and self._attached < _MOST_BYTES:
            wholes = [x[:1] if x.ndim and not unequal_row(x) else x for _, x in values]
            self._process.add(
                "whole", jax.process_index(), name, number, [*map(self._attach, wholes)]
            )

    def _attach(self, array: np.ndarray) -> tuple[str, tuple[int, ...], int]:
        self._process.journal().attach(array.tobytes())
        self._attached += array.nbytes
        return array.dtype.str, array.shape, self._attached - array.nbytes


def _on_host(result: Any) -> _Values:
    return [to_host(leaf) or ("", np.zeros(0)) for leaf in jax.tree.leaves(result)]


def _like(original: np.ndarray, new: np.ndarray) -> np.ndarray | None:
    """The original in the new result's shape. It has one row if its rows were equal."""
    if original.shape == (1, *new.shape):
        return original[0, ...]
    fits = original.shape in (new.shape, (1, *new.shape[1:])) and original.ndim == new.ndim
    return np.broadcast_to(original, new.shape) if fits else None


def _judged(
    expected: list[Any], values: _Values, repeat: Callable[[int], Any]
) -> tuple[list[float], bool]:
    """How far rounding moves each leaf, if that had to be measured; and whether all agree."""
    noise = [0.0] * len(values)
    # One process cannot repeat a collective by itself.
    for trial in range(TRIALS if jax.process_count() == 1 else 0):
        if _agree(expected, values, noise):
            break
        with contextlib.suppress(RuntimeError, ValueError):  # The call has donated its inputs.
            moved = zip(noise, values, _on_host(repeat(trial)))
            noise = [max(own, spread(new, other).largest) for own, (_, new), (_, other) in moved]
    return noise, _agree(expected, values, noise)


def _agree(expected: list[Any], values: _Values, noise: list[float]) -> bool:
    triples = zip(expected, values, noise)
    return not any(difference(old, new, dtype, own) for old, (dtype, new), own in triples)


def _replaced(leaf: Any, values: np.ndarray) -> Any:
    if not isinstance(leaf, jax.Array) or is_key(leaf) or leaf.weak_type or is_global(leaf):
        return leaf
    return jax.device_put(values.astype(leaf.dtype), leaf.sharding)


def nudged_inputs(inputs: Any, trial: int) -> Any:
    """Copies, since the call may donate them."""

    def nudge(leaf: Any) -> Any:
        if not isinstance(leaf, (jax.Array, np.ndarray)) or not (found := to_host(leaf)):
            return leaf
        if is_key(leaf) or getattr(leaf, "weak_type", False):
            return leaf.copy()
        moved = nudged(found[1], trial, found[0]).astype(leaf.dtype)
        return jax.device_put(moved, leaf.sharding) if isinstance(leaf, jax.Array) else moved

    return jax.tree.map(nudge, inputs)
