"""What older JAX releases had and today's lacks: one table, by version. Imports no jax."""

from __future__ import annotations

from pmap_compat._older.catalogue import entries, lookup, moves
from pmap_compat._older.entry import Entry, Kind, Level
from pmap_compat._older.hints import hint
from pmap_compat._older.versions import Version, format_version, parse_version

__all__ = [
    "Entry",
    "Kind",
    "Level",
    "Version",
    "entries",
    "format_version",
    "hint",
    "lookup",
    "moves",
    "parse_version",
]
