"""The releases that had each thing which today's JAX lacks."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from pmap_compat._older.entry import Entry, Kind
from pmap_compat._older.versions import parse_version

HISTORY = Path(__file__).with_name("history.txt")
EARLY_HISTORY = Path(__file__).with_name("early_history.txt")


def removals() -> Iterator[Entry]:
    """An entry for each, as yet with no remedy."""
    for path in (EARLY_HISTORY, HISTORY):
        for line in path.read_text(encoding="utf-8").splitlines():
            if line.startswith("#"):
                continue
            if not line.startswith(" "):
                word, *fields = line.split()
                kind, prefix = Kind(word), "".join(fields[3:])
                since, last, gone = map(parse_version, fields[:3])
                continue
            for member in [line.strip()] if kind is Kind.BEHAVIOUR else line.split():
                yield Entry(kind, prefix + member, since, last, gone, level=None)
