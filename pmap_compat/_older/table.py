"""The table itself, and the questions that it answers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from pmap_compat._older.entry import Entry, Kind, Level
from pmap_compat._older.moved import MOVES
from pmap_compat._older.versions import OLDEST, USUAL, Version

# Methods whose contract changed under the same name, so that no restored name can serve a caller.
UNSERVED_USES = {
    "get_bind_params": "it unpacks Primitive.get_bind_params, which now returns only the parameters"
}


@functools.cache
def entries() -> Mapping[str, Entry]:
    """Every entry, by name."""
    span = OLDEST, (0, 5, 3), (0, 6, 0)
    found = [
        Entry(Kind.NAME, old, *span, Level.ALIASES, new, f"use {new}") for old, new in MOVES.items()
    ]
    return {entry.name: entry for entry in found}


def lookup(name: str) -> Entry | None:
    """The entry for an option or a dotted name, or else for the longest prefix that has one."""
    table = entries()
    while name and name not in table:
        name = name.rpartition(".")[0]
    return table.get(name)


def lookup_keyword(function: str, keyword: str) -> Entry | None:
    return entries().get(f"{function}({keyword}=)")


@functools.cache
def moves() -> Mapping[str, str]:
    """Each plain move's old name, with its new one."""
    return {name: entry.moved_to for name, entry in entries().items() if entry.moved_to}


def serving_version(needed: Iterable[Entry]) -> Version | None:
    """One `--written-for` that restores all of these, if there is any."""
    wanted = list(needed)
    for version in [USUAL, *sorted({entry.last for entry in wanted}, reverse=True)]:
        if all(entry.is_restored(written_for=version) for entry in wanted):
            return version
    return None
