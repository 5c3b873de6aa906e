"""What the checker needs of a file, whether it is a module or a notebook."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from pmap_compat._tools.source.text import Edit, Text


class Location(NamedTuple):
    """Counted from 1. In a notebook, `line` is within the cell and every kind of cell counts."""

    line: int
    column: int
    cell: int | None = None


class Document(Protocol):
    text: Text

    def locate(self, offset: int) -> Location: ...

    def edited(self, edits: Sequence[Edit]) -> bytes:
        """The file with `edits` made to its code, and every other byte as it was."""
