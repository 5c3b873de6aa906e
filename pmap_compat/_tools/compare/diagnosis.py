"""What a difference most likely means, and what to try next."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator

import numpy as np

from pmap_compat._tools.compare.comparator import epsilon, mismatch
from pmap_compat._tools.compare.comparison import Comparison, Divergence
from pmap_compat._tools.compare.environment import moved_defaults
from pmap_compat._tools.compare.model import Exchange, Node, StoredArray, Tolerance
from pmap_compat._tools.compare.nodes import array_pairs, state_of
from pmap_compat._tools.compare.packing import elements

_ROUGHLY = Tolerance(1e-3)
_FACTOR_SHARE = 0.25  # of the leaves that differ
_FACTOR_RESIDUAL = 0.03  # the share of a difference that a constant factor may leave unexplained


def causes(entry: Divergence, processes: int) -> list[str]:
    """What the values of a call show about the kind of fault: one sentence for each kind."""
    if entry.sides is None:
        return []
    old, new = entry.sides
    state = state_of(*old) if entry.is_isolated else {}
    wrong = {leaf.path for leaf in (entry.outputs if entry.is_isolated else entry.inputs)}
    found: dict[str, str] = {}
    factors = 0
    for node, before, now in array_pairs(old.inputs + old.outputs, new.inputs + new.outputs):
        if node.path in wrong:
            with np.errstate(all="ignore"):
                kind, text = (
                    _about_rows(node, before, now)
                    or _about_factor(node, before, now, state.get(node.path), processes)
                    or ("", "")
                )
            found.setdefault(kind, text)
            factors += kind == "factor"
    found.pop("", None)
    if "together" not in found and (counter := _counter_astray(entry)):
        return [
            f"{counter} only advances from call to call, so rounding cannot move it. Before this "
            "call it was seeded, reset or restored in another way, or an update was dropped."
        ]
    # An optimizer's second moments have the square of the rows' factor. And among many leaves that
    # differ, a few may fit a factor by chance.
    if "rows" in found or factors < _FACTOR_SHARE * len(wrong):
        found.pop("factor", None)
    if not found and entry.is_isolated and (mask := _uneven_mask(old, wrong)):
        found["mask"] = (
            f"{mask} looks like a mask that keeps more examples in some rows than in others. A "
            "masked mean over each local batch then differs from one over the whole batch."
        )
    return list(found.values())


def _counter_astray(entry: Divergence) -> str | None:
    astray = entry.call.astray if entry.call and not entry.is_isolated else ()
    return next((leaf.path for leaf in entry.inputs + entry.outputs if leaf.path in astray), None)


def _about_rows(node: Node, old: StoredArray, new: StoredArray) -> tuple[str, str] | None:
    before, now = _rows(old), _rows(new)
    is_mean = is_pooled = is_first_right = False
    if before is not None and now is not None and epsilon(node.kind):
        is_mean = not mismatch(before[0], now.mean(0), _ROUGHLY)
        is_pooled = not mismatch(before.mean(0), now[0], _ROUGHLY)
        if before.shape[1] > 1 and all((rows == rows.round()).all() for rows in (before, now)):
            return None  # Rows of flags or counts are often equal, or right, by chance.
        is_first_right = not mismatch(before[0], now[0]) and bool(mismatch(before, now))
    if old.equal_rows and not new.equal_rows:
        evidence = ", though their mean is right" if is_mean else ""
        return "apart", (
            f"The rows of {node.path} have come apart{evidence}. A pmean or psum is lost, so each "
            "row has a gradient or statistics of its local batch alone."
        )
    if old.equal_rows is False and new.equal_rows:
        if is_pooled:
            return "pooled", (
                f"Every row of {node.path} now holds the mean of the recorded rows. Statistics of "
                "the local batch have become those of the whole batch."
            )
        return "together", (
            f"The rows of {node.path} used to differ and are now equal. All rows may have got one "
            "key, or statistics of the local batch have become those of the whole batch."
        )
    if is_first_right and not old.equal_rows:
        return "first", (
            f"The first row of {node.path} is right and others are not. All rows may have got one "
            "key, or the first row's data."
        )
    return None


def _about_factor(
    node: Node, old: StoredArray, new: StoredArray, origin: Node | None, processes: int
) -> tuple[str, str] | None:
    if np.dtype(old.storage).kind != "f":
        return None
    before, now = (elements(array).astype(np.float64) for array in (old, new))
    candidates = [(node.path, before, now)]
    if origin and origin.array:
        start = elements(origin.array)
        candidates.insert(0, (f"The update of {node.path}", before - start, now - start))
    rows = old.shape[0] * processes if old.shape else 1
    for what, was, got in candidates:
        factor = was @ got / (was @ was)
        residual = np.linalg.norm(got - factor * was)
        # Anything that is far smaller would fit a factor near 0.
        if not residual <= _FACTOR_RESIDUAL * min(np.linalg.norm(got - was), np.linalg.norm(got)):
            continue
        shown = 1 + float(f"{factor - 1:.2g}") if abs(factor - 1) < 0.1 else float(f"{factor:.3g}")
        text = f"{what} is {shown:.10g} times the recorded one"
        if rows > 1 and math.isclose(factor, rows, rel_tol=0.02):
            return "rows", f"{text}, and there are {rows} rows: a sum stands where a mean was."
        if rows > 1 and math.isclose(factor, 1 / rows, rel_tol=0.02):
            return "rows", f"{text}, and there are {rows} rows: a mean stands where a sum was."
        if len(np.unique(was)) > 2:  # Any one number is a multiple of any other.
            return "factor", f"{text}: a constant factor, such as a learning rate, has changed."
    return None


def _rows(array: StoredArray) -> np.ndarray | None:
    """One vector for each row, if the array has rows and was stored whole."""
    if array.summary or not array.shape or array.shape[0] < 2 or not math.prod(array.shape):
        return None
    return elements(array).reshape(array.shape[0], -1)


def _uneven_mask(call: Exchange, wrong: set[str]) -> str | None:
    """The path of an input with a 0 or 1 for each example or token, and unequal counts of them."""
    metrics = {
        x.path for x in call.outputs if x.array and len(x.array.shape) < 2 and epsilon(x.kind)
    }
    if metrics and not metrics & wrong:
        return None  # Another mean would show in the loss.
    data = [node for node in call.inputs if not _comes_back(node, call)]
    for rank in (2, 3):
        for node in data:
            rows = _rows(node.array) if node.array and len(node.array.shape) == rank else None
            if rows is not None and np.isin(rows, (0, 1)).all() and np.ptp(rows.sum(1)):
                return node.path
    return None


def _comes_back(taken: Node, call: Exchange) -> bool:
    """Whether an input is state, such as which games have ended: a result has its type, and either
    has its field's name or it is a result itself."""
    field = re.search(r"(\.\w+|\['\w+'\])$", taken.path)
    return any(
        taken.source or (field and node.path.endswith(field[0]))
        for node in call.outputs
        if node.array and taken.array
        if (node.kind, node.array.shape) == (taken.kind, taken.array.shape)
    )


def about_place(entry: Divergence, has_causes: bool) -> Iterator[str]:
    """For a call whose results differ though it had the recorded inputs."""
    is_small = all(difference.may_be_rounding for difference in entry.outputs)
    moved = entry.call is not None and entry.call.moved
    start = "The inputs agreed"
    if entry.inputs or entry.inputs_drifted:
        start = "It was called again on the recorded inputs"
    place = "function" if moved or (entry.call and entry.call.through) else "pmap"
    yield f"{start}, so the cause lies in this {place} or in what it closes over."
    if is_small and not has_causes:
        yield "The errors are small, but larger than those that rounding was seen to cause."
    elif moved and not has_causes:
        yield (
            "It has left pmap. Look for statistics or a masked mean that were over the local "
            "batch, one key on all devices, or a gradient that check_vma=True has already summed."
        )


def about_missing(entry: Divergence, comparison: Comparison) -> Iterator[str]:
    if entry.function in comparison.run.traced:
        yield "It now runs under a transformation that shows no values, such as jax.vjp."
    elif (entry.process, entry.function) not in comparison.run.totals:
        yield (
            "If it has left pmap, give jax.jit or jax.shard_map that same function. If it is gone "
            f"for good, pass --ignore {waiver(entry.function)}."
        )


def waiver(function: str) -> str:
    return shlex.quote(f"{function}:*")


def remedies(comparison: Comparison) -> Iterator[str]:
    if version := version_to_suggest(comparison):
        moved = "; ".join(_moved_defaults(comparison))
        yield (
            f"Defaults of JAX have moved since the recording ({moved}). To restore them, compare "
            f"with --written-for {version}."
        )
    was, now = (x.environment.get("device count") for x in (comparison.baseline, comparison.run))
    if not comparison.agrees and isinstance(was, int) and isinstance(now, int) and now < was:
        yield f"The baseline had {was} devices. To stand in for them, pass --virtual-devices {was}."
    if comparison.passing is not None:
        value = f"{comparison.passing:g}"
        yield f"The run would pass with --rtol {value} --atol {value}, which could hide a fault."


def version_to_suggest(comparison: Comparison) -> str | None:
    has_other_values = any(entry.inputs or entry.outputs for entry in comparison.divergences)
    if has_other_values and not comparison.terms.written_for and _moved_defaults(comparison):
        return str(comparison.baseline.environment["jax"])
    return None


def _moved_defaults(comparison: Comparison) -> list[str]:
    return moved_defaults(comparison.baseline.environment, comparison.run.environment)
