"""Where a run read a row, in a form that outlasts edits to the rest of the file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Read(NamedTuple):
    source: str  # the line on which the expression ends
    occurrence: int  # which of the file's lines with that text it is, from 1
    occurrences: int  # how many of those there are
    end_column: int  # the number of UTF-8 bytes up to the end of the expression

    @classmethod
    def at(cls, lines: Sequence[str], line: int, end_column: int) -> Read | None:
        if line > len(lines):  # code from a string, or a file that has changed
            return None
        source = lines[line - 1].rstrip()
        twins = _numbers(lines, source)
        return cls(source, twins.index(line) + 1, len(twins), end_column)

    def line_in(self, lines: Sequence[str]) -> int | None:
        """Its line today; None if it was edited, or can no longer be told from its twins."""
        twins = _numbers(lines, self.source)
        return twins[self.occurrence - 1] if len(twins) == self.occurrences else None


def _numbers(lines: Sequence[str], source: str) -> list[int]:
    return [number for number, text in enumerate(lines, 1) if text.rstrip() == source]
