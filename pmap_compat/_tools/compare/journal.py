"""How calls lie in a spool: each process writes a journal, and the launcher merges them."""

from __future__ import annotations

import dataclasses
import json
import threading
from pathlib import Path
from typing import Any

from pmap_compat._tools.compare.codec import Encoder, decode_call
from pmap_compat._tools.compare.model import BaselineError, Call, Limits, Recording, Total
from pmap_compat._tools.files import map_file
from pmap_compat._tools.trace.spool import Spool, Tally, read_lines


class Journal:
    def __init__(self, spool: Spool) -> None:
        self._tally = Tally(spool)
        self._lines = spool.new_file(".calls")
        self._data = self._lines.with_suffix(".data")
        self._data.touch()
        self._encoder = Encoder(lambda data: _append(self._data, data))
        self._lock = threading.Lock()

    def count(self, key: tuple[int, str], ordered: bool, moved: bool) -> None:
        self._tally.add(("moved" if moved else "mapped", *key, ordered))

    def count_traced(self, function: str) -> None:
        self._tally.add(("traced", function))

    def note(self, text: str) -> None:
        self._tally.add(("note", text))

    def store(self, call: Call, began: int, environment: dict[str, Any]) -> None:
        with self._lock:
            line = json.dumps(
                [began, environment, self._encoder.call(call), call.moved, call.overall]
            )
            _append(self._lines, f"{line}\n".encode())


def _append(path: Path, data: bytes | memoryview) -> None:
    with path.open("ab") as file:
        file.write(data)


def merge_journals(spool: Spool, limits: Limits, label: str) -> Recording:
    if not spool.intact:
        raise BaselineError(
            "a pmap call could not be recorded, for the reason printed on standard error. If the "
            f"disk that holds {spool.folder.parent} is full, set TMPDIR to a larger one."
        )
    recording = Recording(limits, label)
    entries = []
    for file in spool.folder.glob("*.calls"):
        lines = read_lines(file)  # before the data, to which a lingering worker may still add
        data = map_file(file.with_suffix(".data"))
        for began, setup, fields, moved, overall in lines:
            call = dataclasses.replace(decode_call(fields, data), moved=moved, overall=overall)
            entries.append((began, setup, call))
    entries.sort(key=lambda entry: entry[0])
    recording.calls = [call for _, _, call in entries]
    if entries:
        recording.environment = entries[0][1]
        recording.process_count = max(setup["process count"] for _, setup, _ in entries)

    for (kind, *fields), (count, _) in sorted(spool.totals().items()):
        if kind in ("traced", "note"):
            (recording.traced if kind == "traced" else recording.notes).extend(fields)
        else:
            process, function, ordered = fields
            totals = recording.moved_totals if kind == "moved" else recording.totals
            totals[process, function] = Total(count, ordered) + totals.get((process, function))
    # A script may start the same cluster twice, and then each run numbers its calls from 1.
    seen = set()
    for call in recording.calls:
        if (call.key, call.overall) in seen:
            totals = recording.moved_totals if call.moved else recording.totals
            totals[call.key] = Total(totals[call.key].calls, ordered=False)
        seen.add((call.key, call.overall))
    return recording
