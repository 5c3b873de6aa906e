"""What a difference most likely means, and what to try next."""

from __future__ import annotations

from collections.abc import Iterator

from pmap_compat import _older
from pmap_compat._tools.compare.comparison import Comparison, Divergence

_THREEFRY = "jax_threefry_partitionable"
# The changes that move numbers with no error. The others stop a program, and then it gets a hint.
_SILENT = "jax_", "jax.random.", "jax.numpy.empty", "jax.numpy.hypot"


def about_outputs(entry: Divergence) -> Iterator[str]:
    """For a call whose inputs agreed and whose outputs did not."""
    is_small = all(difference.may_be_rounding for difference in entry.outputs)
    moved = entry.call is not None and entry.call.moved
    if entry.drift:
        worst = max(entry.drift, key=lambda difference: difference.largest_error or 0)
        error = f"largest error {worst.largest_error:.3g}, " if worst.largest_error else ""
        yield (
            f"The inputs agreed only within tolerance ({error}in {worst.path}), so this call may "
            "just have magnified earlier rounding. --replay tells that from a fault."
        )
    elif is_small:
        yield "The inputs agreed exactly, and the errors are small enough to be rounding."
    else:
        place = "function" if moved else "pmap"
        yield f"The inputs agreed, so the cause lies in this {place} or in what it closes over."
    if moved and not is_small:
        yield (
            "It has left pmap. Look for a lost pmean, one key on all devices, or a gradient that "
            "check_vma=True has already summed over the devices."
        )


def about_missing(entry: Divergence, comparison: Comparison) -> str:
    if entry.function in set(comparison.run.traced) - set(comparison.baseline.traced):
        return (
            "It now runs inside another jit or transformation, where it has no values. Give the "
            "outermost jitted function this name."
        )
    return "If it has left pmap, give jax.jit or jax.shard_map a function of this name."


def remedies(comparison: Comparison) -> Iterator[str]:
    if version := version_to_suggest(comparison):
        moved = "; ".join(_moved_defaults(comparison))
        yield (
            f"Defaults of JAX have moved since the recording ({moved}). To restore them, compare "
            f"with --written-for {version}."
        )
    if comparison.passing is not None:
        value = f"{comparison.passing:g}"
        first = comparison.divergences[0]
        if first.drift or all(leaf.may_be_rounding for leaf in first.inputs or first.outputs):
            caution = "Before you allow that, try --replay, which keeps rounding from adding up"
        else:
            caution = "But the first error is larger than rounding usually is"
        yield f"The run would pass with --rtol {value} --atol {value}. {caution}."


def version_to_suggest(comparison: Comparison) -> str | None:
    has_other_values = any(entry.inputs or entry.outputs for entry in comparison.divergences)
    if has_other_values and not comparison.written_for and _moved_defaults(comparison):
        return str(comparison.baseline.environment["jax"])
    return None


def _moved_defaults(comparison: Comparison) -> list[str]:
    before, now = comparison.baseline.environment, comparison.run.environment
    try:
        old, new = (_older.parse_version(str(setup.get("jax"))) for setup in (before, now))
    except ValueError:  # a release that the table does not know
        return []
    # Either run may have set an option itself, so its recorded value counts and not the table's.
    flipped = old < (0, 5) <= new and (before.get(_THREEFRY), now.get(_THREEFRY)) == (
        "False",
        "True",
    )
    return [_THREEFRY] * flipped + [
        entry.name
        for entry in _older.entries().values()
        if entry.kind is _older.Kind.BEHAVIOUR
        and entry.level is _older.Level.WRITTEN_FOR
        and entry.name.startswith(_SILENT)
        and entry.existed_in(old)
        and not entry.existed_in(new)
        and not any(option in entry.name for option in now if option.startswith("jax_"))
    ]
