"""A function's own source, with its collectives taken out."""

from __future__ import annotations

import ast
import inspect
import textwrap
import types
from collections.abc import Sequence
from typing import Any

from pmap_compat._tools.migrate.explain.survey import Collective

_REDUCTIONS = {"psum", "pmean", "pmax", "pmin"}  # Over the whole batch, each leaves its operand.
_ATOMS = ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Tuple, ast.List, ast.Dict


def without_collectives(fun: Any, collectives: Sequence[Collective]) -> list[str]:
    """The lines of its `def`, or none if they are not at hand or do not hold every collective."""
    if not isinstance(fun, types.FunctionType) or hasattr(fun, "__wrapped__"):
        return []
    try:
        lines, first = inspect.getsourcelines(fun)
        text = textwrap.dedent("".join(lines))
        (definition,) = ast.parse(text).body
    except (OSError, SyntaxError, ValueError):
        return []
    inside = {(fun.__code__.co_filename, first + i) for i in range(len(lines))}
    if not isinstance(definition, ast.FunctionDef) or any(c[1:] not in inside for c in collectives):
        return []
    wanted = {collective.line - first + 1 for collective in collectives}
    data = text.encode()  # The parser counts columns in bytes.
    starts = [0, 0]
    for line in data.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))

    def span(node: Any) -> tuple[int, int]:
        return starts[node.lineno] + node.col_offset, starts[node.end_lineno] + node.end_col_offset

    def is_reduction(node: Any) -> bool:
        if not isinstance(node, ast.Call) or not node.args:
            return False
        is_listed = wanted.intersection(range(node.lineno, (node.end_lineno or 0) + 1))
        return bool(is_listed) and ast.unparse(node.func).rpartition(".")[2] in _REDUCTIONS

    edits, idle = [(0, starts[definition.lineno], b"")], []  # The decorators are the pmap.
    node: Any
    for node in ast.walk(definition):
        if isinstance(node, ast.Assign) and is_reduction(call := node.value):
            (start, end), operand = span(node), call.args[0]  # type: ignore[attr-defined]
            before, after = (
                data[starts[node.lineno] : start],
                data[end : starts[(node.end_lineno or 0) + 1]],
            )
            is_alone = not before.strip() and after.strip()[:1] in (b"", b"#")
            if is_alone and [*map(ast.unparse, node.targets)] == [ast.unparse(operand)]:
                idle.append(call)
                edits.append((start - len(before), end + len(after), b""))
        elif is_reduction(node) and node not in idle:
            (start, end), (left, right) = span(node), span(node.args[0])
            opening, closing = (b"", b"") if isinstance(node.args[0], _ATOMS) else (b"(", b")")
            edits += [(start, left, opening), (right, end, closing)]
    for start, end, replacement in sorted(edits, reverse=True):
        data = data[:start] + replacement + data[end:]
    return data.decode().rstrip().split("\n")
