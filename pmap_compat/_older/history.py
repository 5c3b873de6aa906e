"""The releases that had each thing which today's JAX lacks."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from pmap_compat._older.entry import Entry, Kind
from pmap_compat._older.versions import parse_version

HISTORY = Path(__file__).with_name("history.txt")
_BY_HAND = Path(__file__).with_name("dated_by_hand.txt")


def removals() -> Iterator[Entry]:
    """An entry for each, as yet with no remedy. Of two with one name, the later holds."""
    for path in (HISTORY, _BY_HAND):
        for line in path.read_text(encoding="utf-8").splitlines():
            if line.startswith("#"):
                continue
            if not line.startswith(" "):
                word, *fields = line.split()
                kind, prefix = Kind(word), "".join(fields[3:])
                since, last, gone = map(parse_version, fields[:3])
                continue
            for member in line.split():
                yield Entry(kind, prefix + member, since, last, gone, level=None)
