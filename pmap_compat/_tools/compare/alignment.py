"""Bring a run and a baseline to the same terms before their calls are paired."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from pmap_compat._tools.compare.model import STATIC_FIELD, Call, Node, Recording, Total


def align(
    baseline: Recording, run: Recording, ignore: Sequence[str]
) -> tuple[Recording, Recording]:
    run = _with_moved_calls(baseline, run)
    patterns = {path: _pattern(path) for path in ignore}
    unused = set(ignore)

    def keeps(call: Call, node: Node) -> bool:
        if node.kind.startswith(STATIC_FIELD) and not baseline.has_static_fields:
            return False
        place = _unquoted(f"{call.function}:{node.path}")
        matching = {path for path, pattern in patterns.items() if pattern.match(place)}
        unused.difference_update(matching)
        return not matching

    kept = [_filtered(recording, keeps) for recording in (baseline, run)]
    notes = [
        f"nothing by --ignore {path}, which matches no value"
        if path in unused
        else f"{path}, as asked"
        for path in ignore
    ]
    return kept[0], replace(kept[1], notes=run.notes + notes)


def _with_moved_calls(baseline: Recording, run: Recording) -> Recording:
    """Calls through `jit` count only where pmap calls are lacking: a program may make both."""
    none = Total(0, ordered=True)
    moved = {
        key: total + run.totals.get(key)
        for key, total in run.moved_totals.items()
        if run.totals.get(key, none).calls < baseline.totals.get(key, none).calls
    }
    calls = [
        replace(call, number=call.overall) if call.key in moved else call
        for call in run.calls
        if call.key in moved or not call.moved
    ]
    return replace(run, calls=calls, totals=run.totals | moved, moved_totals={})


def _filtered(recording: Recording, keeps: Callable[[Call, Node], bool]) -> Recording:
    calls = []
    for call in recording.calls:
        inputs, outputs = (
            tuple(node for node in nodes if keeps(call, node))
            for nodes in (call.inputs, call.outputs)
        )
        # A call whose every array is ignored must not count as compared.
        if any(node.array for node in call.outputs) and not any(node.array for node in outputs):
            outputs = ()
        calls.append(replace(call, inputs=inputs, outputs=outputs))
    return replace(recording, calls=calls)


def _pattern(path: str) -> re.Pattern[str]:
    """For `[FUNCTION:]PATH`, in which `*` stands for any text."""
    text = ".*".join(map(re.escape, _unquoted(path).split("*")))
    scope = r"[^:]*:" if re.match(r"(args|kwargs|out)\b(?!:)|\*[^:]*$", path) else r"([^:]*\.)?"
    return re.compile(rf"{scope}{text}(?=$|[.\[#])")


def _unquoted(path: str) -> str:
    return re.sub("['\"]", "", path)  # A shell takes them away.
