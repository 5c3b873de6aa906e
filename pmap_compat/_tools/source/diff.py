"""A unified diff of a file's bytes, which `git apply` and `patch -p1` accept."""

from __future__ import annotations

import difflib
import io
import os
from collections.abc import Iterator
from pathlib import Path

_LOOKAHEAD = 50


class _NearestMatcher(difflib.SequenceMatcher):
    """Pairs each line with the nearest equal one.

    Fixes are small and local, and difflib's search for the longest match is quadratic on a long
    file with many of them.
    """

    def __init__(self, before: list[bytes], after: list[bytes]) -> None:
        super().__init__()
        self._before, self._after = before, after

    def get_matching_blocks(self) -> list[difflib.Match]:
        before, after = self._before, self._after
        blocks, i, j = [], 0, 0
        while i < len(before) and j < len(after):
            size = 0
            while self._equal(i + size, j + size):
                size += 1
            if size:
                blocks.append(difflib.Match(i, j, size))
            i, j = self._next_match(i + size, j + size)
        return [*blocks, difflib.Match(len(before), len(after), 0)]

    def _equal(self, i: int, j: int) -> bool:
        return i < len(self._before) and j < len(self._after) and self._before[i] == self._after[j]

    def _next_match(self, i: int, j: int) -> tuple[int, int]:
        for distance in range(1, _LOOKAHEAD):
            for skipped in range(distance + 1):
                if self._equal(i + skipped, j + distance - skipped):
                    return i + skipped, j + distance - skipped
        return i + _LOOKAHEAD // 2, j + _LOOKAHEAD // 2


def unified(path: Path, before: bytes, after: bytes) -> Iterator[bytes]:
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    yield b"--- %s\n" % _header("a", path)
    yield b"+++ %s\n" % _header("b", path)
    for hunk in _NearestMatcher(old, new).get_grouped_opcodes():
        (_, i, _, j, _), (_, _, i_end, _, j_end) = hunk[0], hunk[-1]
        yield b"@@ -%d,%d +%d,%d @@\n" % (i + 1, i_end - i, j + 1, j_end - j)
        for tag, i, i_end, j, j_end in hunk:
            if tag == "equal":
                yield from _marked(b" ", old[i:i_end])
            else:
                yield from _marked(b"-", old[i:i_end])
                yield from _marked(b"+", new[j:j_end])


def _marked(mark: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield mark + line.removesuffix(b"\n") + b"\n"
        if not line.endswith(b"\n"):
            yield b"\\ No newline at end of file\n"


def _header(side: str, path: Path) -> bytes:
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    name = os.fsencode(f"{side}/{path.as_posix().lstrip('/')}")
    quoted = b"".join(b"\\%03o" % c if c < 32 or c in b'"\\\x7f' else b"%c" % c for c in name)
    if quoted != name:
        return b'"%s"' % quoted
    return name + b"\t" if b" " in name else name
