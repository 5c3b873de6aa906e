"""Moves names from a `from jax import ...` to a `from pmap_compat import ...`."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator

from pmap_compat._tools.lint.fixing.statements import insert_after
from pmap_compat._tools.lint.text import Edit, Text

_MODULE = re.compile(r"from[\s\\]+(\w+)")
_COMMA = re.compile(r"(?:[\s\\]|#[^\r\n]*[\r\n])*(,[ \t]*)")


def move_names(text: Text, statement: ast.ImportFrom, moved: Collection[ast.alias]) -> list[Edit]:
    if len(moved) == len(statement.names):
        module = _MODULE.match(text.code, text.start(statement))
        assert module is not None
        return [Edit(*module.span(1), "pmap_compat")]
    names = ", ".join(ast.unparse(alias) for alias in statement.names if alias in moved)
    cuts = _joined(_cuts(text, statement, moved))
    return [
        *(_with_blank_space(text, *cut) for cut in cuts),
        insert_after(text, statement, f"from pmap_compat import {names}"),
    ]


def _cuts(
    text: Text, statement: ast.ImportFrom, moved: Collection[ast.alias]
) -> Iterator[tuple[int, int]]:
    """Each moved name with one comma, and never a comment."""
    aliases, bracketed = statement.names, text.of(statement).endswith(")")
    last_kept = max(index for index, alias in enumerate(aliases) if alias not in moved)
    tail = text.end(aliases[last_kept]), text.end(aliases[-1])
    # Trailing names go with the comma before them, unless that would displace a comment.
    one_line = aliases[last_kept].end_lineno == aliases[-1].end_lineno
    if one_line or "#" not in text.code[tail[0] : text.line_end(tail[1])[0]] or not bracketed:
        aliases = aliases[:last_kept]
        if tail[0] < tail[1]:
            yield tail
    for alias in aliases:
        if alias in moved:
            yield text.start(alias), text.end(alias)
            if comma := _COMMA.match(text.code, text.end(alias)):
                yield comma.span(1)


def _joined(cuts: Iterator[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(cuts):
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _with_blank_space(text: Text, start: int, end: int) -> Edit:
    """Widens a cut that would leave an empty line, or spaces at the end of one."""
    line_end, newline = text.line_end(end)
    if text.code[end:line_end].strip() or not text.code[start].isalpha():
        return Edit(start, end)
    line_start = text.line_start(start)
    kept = text.code[line_start:start].rstrip()
    return Edit(line_start + len(kept), line_end + (0 if kept else len(newline)))
