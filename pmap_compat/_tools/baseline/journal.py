"""How calls lie in a spool: each process writes a journal, and the launcher merges them."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import Any

from pmap_compat._tools.baseline.codec import Encoder, decode_call
from pmap_compat._tools.baseline.model import BaselineError, Call, Limits, Recording, Total
from pmap_compat._tools.files import map_file
from pmap_compat._tools.spool import Spool, Tally, read_lines


class Journal:
    def __init__(self, spool: Spool) -> None:
        self._tally = Tally(spool)
        self._lines = spool.new_file(".calls")
        self._data = self._lines.with_suffix(".data")
        self._data.touch()
        self._encoder = Encoder(lambda data: _append(self._data, data))
        self._lock = threading.Lock()

    def count(self, key: tuple[int, str], ordered: bool) -> None:
        self._tally.add((*key, ordered))

    def count_traced(self, function: str) -> None:
        self._tally.add((None, function, None))

    def store(self, call: Call, began: int, environment: dict[str, Any]) -> None:
        with self._lock:
            line = json.dumps([began, environment, self._encoder.call(call)])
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
        entries += [(began, setup, decode_call(call, data)) for began, setup, call in lines]
    entries.sort(key=lambda entry: entry[0])
    recording.calls = [call for _, _, call in entries]
    if entries:
        recording.environment = entries[0][1]
        recording.process_count = max(setup["process count"] for _, setup, _ in entries)

    for (process, function, ordered), (count, _) in spool.totals().items():
        if process is None:
            recording.traced.append(function)
        else:
            before = recording.totals.get((process, function), Total(0, True))
            total = Total(before.calls + count, before.ordered and ordered)
            recording.totals[process, function] = total
    recording.traced.sort()
    # A script may start the same cluster twice, and then each run numbers its calls from 1.
    seen = set()
    for call in recording.calls:
        if (call.key, call.number) in seen:
            recording.totals[call.key] = Total(recording.totals[call.key].calls, ordered=False)
        seen.add((call.key, call.number))
    return recording
