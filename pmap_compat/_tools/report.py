"""The run-time report: what the shim did that stock JAX would not, by call site."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pmap_compat import _events
from pmap_compat._tools.files import printable, replacing, short_path
from pmap_compat._tools.spool import Key, Spool, Tally

TERMINAL = "-"

_FILE_SUFFIXES = (".json", ".txt", ".log", ".md")
_PROGRAM_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".ipynb")


class Row(NamedTuple):
    file: str
    line: int
    kind: str
    subject: str
    times: int
    nbytes: int


def reporting(folder: str) -> contextlib.AbstractContextManager[None]:
    """Count this process's events in the spool at `folder`."""
    spool = Spool(folder)
    tally = Tally(spool)

    def count(event: _events.Event) -> None:
        with spool.guard("add to the report"):
            tally.add((event.file, event.line, event.kind, event.subject), event.nbytes)

    return _events.listening(count)


def is_report_name(word: str) -> bool:
    """Whether the word after a report option is its FILE, and not the script or a test path."""
    return word.lower().endswith(_FILE_SUFFIXES) or word in ("/dev/stdout", "/dev/stderr")


def check_destination(destination: str) -> None:
    """Raise ValueError, before a long run, if its report could not or must not go there."""
    path = Path(destination)
    if destination == TERMINAL:
        return
    if path.resolve().suffix.lower() in _PROGRAM_SUFFIXES:
        raise ValueError(f"{destination} is the name of a program; name a .txt or .json file")
    if path.is_dir():
        raise ValueError(f"{destination!r} is a folder; name a .txt or .json file")
    if not path.parent.is_dir():
        raise ValueError(f"the folder of {destination} does not exist; create it first")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{destination} is not writable; name another file")


def write_file(destination: str, text: str) -> None:
    path, content = Path(destination), f"{text}\n".encode(errors="backslashreplace")
    if destination.startswith("/dev/") or (path.exists() and not path.is_file()):
        with path.open("ab") as stream:  # a device or a pipe cannot be replaced
            stream.write(content)
    else:
        with replacing(path) as file:
            file.write(content)


class Report:
    def __init__(self, totals: Mapping[Key, tuple[int, int]], directory: str, intact: bool) -> None:
        self._rows = sorted(
            Row(short_path(file, directory), line, kind, subject, *amounts)
            for (file, line, kind, subject), amounts in totals.items()
        )
        self._intact = intact
        self._warnings = [] if intact else ["some events could not be saved, and are missing"]
        if not self._rows and _has_legacy_engine():
            self._warnings.append(
                "this JAX still has the legacy pmap, so the shim had nothing to do; make the "
                "report on the JAX that you are moving to"
            )

    def deliver(self, destination: str) -> tuple[str, bool]:
        """Write the file, if one was asked for. Return what to print, and whether all is well."""
        if destination == TERMINAL:
            return self.text(), self._intact
        is_json = destination.lower().endswith(".json")
        try:
            write_file(destination, self.json() if is_json else self.text())
        except OSError as error:
            return f"{self.text()}\nCannot write {destination}: {error.strerror}", False
        summary = f"pmap-compat report: {len(self._rows)} finding(s), written to {destination}"
        return "\n".join([summary, *self._warning_lines()]), self._intact

    def json(self) -> str:
        events = [
            {
                "file": row.file,
                "line": row.line,
                "kind": row.kind,
                "subject": row.subject,
                "count": row.times,
                "bytes": row.nbytes,
                "remedy": _events.REMEDIES.get(row.kind),
            }
            for row in self._rows
        ]
        return json.dumps({"version": 1, "events": events, "warnings": self._warnings}, indent=2)

    def text(self) -> str:
        return "\n".join([*self._findings(), *self._warning_lines()])

    def _warning_lines(self) -> list[str]:
        return [f"Warning: {warning}." for warning in self._warnings]

    def _findings(self) -> Iterator[str]:
        if not self._rows:
            yield "pmap-compat report: the shim did nothing that stock JAX would not."
            return
        yield "pmap-compat report: what the shim did that stock JAX would not"
        table = [["call site", "kind", "subject", "count", "bytes"]]
        for row in self._rows:
            size = f"{row.nbytes:,}" if row.nbytes else ""
            cells = f"{row.file}:{row.line}", row.kind, row.subject, f"{row.times:,}", size
            table.append([printable(cell) for cell in cells])
        widths = [max(map(len, column)) for column in zip(*table)]
        for line in table:
            padded = (f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<<>>", widths))
            yield f"  {'  '.join(padded)}".rstrip()
        yield "To remove them:"
        kinds = {row.kind for row in self._rows}
        yield from (f"  {kind}: {how}" for kind, how in _events.REMEDIES.items() if kind in kinds)


def _has_legacy_engine() -> bool:
    from pmap_compat import _jax  # late, because it imports jax

    return _jax.LEGACY_ENGINE_IS_DEFAULT
