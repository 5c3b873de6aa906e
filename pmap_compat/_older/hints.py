"""The closing sentence for a program that died on something in the table."""

from __future__ import annotations

from pmap_compat._older.table import lookup
from pmap_compat._older.versions import format_version


def hint(error: BaseException) -> str | None:
    """The option that restores what `error` missed, or the package to upgrade; None if unknown."""
    owner = getattr(getattr(error, "obj", None), "__name__", None)
    entry = lookup(f"{owner}.{getattr(error, 'name', None)}")
    if entry is None:
        return None
    return f"{entry.removal}. `--written-for {format_version(entry.written_for)}` restores it."
