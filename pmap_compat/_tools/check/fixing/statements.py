"""Edits that add or remove whole statements, in the file's own indentation and line ends."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection

from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.source.text import LINE_END, Edit, Text

_NOTHING_BUT_A_COMMENT = re.compile(r"[ \t\f]*(#.*)?")


def _has_own_lines(text: Text, statement: ast.stmt) -> bool:
    """False in `if x: statement` and `statement; other`."""
    start, end = text.start(statement), text.end(statement)
    line = text.line_start(start)
    return (
        not text.code[line:start].strip()
        and not text.code.endswith(("\\\n", "\\\r\n", "\\\r"), 0, line)
        and _NOTHING_BUT_A_COMMENT.fullmatch(text.code, end, text.line_end(end)[0]) is not None
    )


def _newline(text: Text, offset: int) -> str:
    nearest = LINE_END.search(text.code, offset) or LINE_END.search(text.code)
    return nearest[0] if nearest else "\n"


def insert_after(text: Text, statement: ast.stmt, code: str) -> Edit:
    start, end = text.start(statement), text.end(statement)
    if not _has_own_lines(text, statement):
        return Edit(end, end, f"; {code}")
    end = text.line_end(end)[0]
    return Edit(end, end, _newline(text, end) + text.code[text.line_start(start) : start] + code)


def insert_at_top(module: Module, code: str) -> Edit:
    """Before everything but comments, the docstring and imports from __future__."""
    body = module.tree.root.body
    preamble = [node for node in body if getattr(node, "module", None) == "__future__"]
    if ast.get_docstring(module.tree.root, clean=False) is not None:
        preamble.insert(0, body[0])
    if preamble:
        return insert_after(module.text, preamble[-1], code)
    first = [*getattr(body[0], "decorator_list", ()), body[0]][0]
    start = module.text.line_start(module.text.start(first))
    return Edit(start, start, code + _newline(module.text, start))


def remove(module: Module, statement: ast.stmt, removed: Collection[ast.stmt]) -> Edit:
    """Removes one of the statements in `removed`, leaving `pass` where the syntax needs one."""
    text = module.text
    start, end = text.start(statement), text.end(statement)
    block = module.tree.block(statement)
    empties_block = block[0] is statement and all(sibling in removed for sibling in block)
    if empties_block or not _has_own_lines(text, statement):
        return Edit(start, end, "pass")
    line_end, newline = text.line_end(end)
    if comment := text.code[end:line_end].lstrip():
        return Edit(start, line_end - len(comment))
    return Edit(text.line_start(start), line_end + len(newline))
