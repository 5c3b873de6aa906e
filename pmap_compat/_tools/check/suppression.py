"""`# pmap-compat: ignore[CODE]` comments."""

from __future__ import annotations

import ast
import bisect
import itertools
import re

from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.check.findings import Match, Rule
from pmap_compat._tools.source.syntax import end, start

_COMMENT = re.compile(
    r"#[ \t]*pmap-compat:[ \t]*ignore(?:[ \t]*\[([^\]\r\n]*)\]|(?![ \t]*[\w\[-]))"
)
_EVERY_RULE = "*"


class Suppressions:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._by_line: dict[int, set[str]] = {}
        comments = list(_COMMENT.finditer(module.text.code))
        starts, ends = _string_spans(module) if comments else ([], [])
        for comment in comments:
            before = bisect.bisect_right(starts, comment.start())
            if not before or ends[before - 1] <= comment.start():
                words = _EVERY_RULE if comment[1] is None else comment[1].lower()
                line = module.text.locate(comment.start())[0]
                self._by_line.setdefault(line, set()).update(words.replace(",", " ").split())

    def covers(self, rule: Rule, match: Match) -> bool:
        """A comment counts on the finding's line, or on the first or last of its statement."""
        if not self._by_line:
            return False
        lines = set()
        for node in filter(None, (match.node, match.imported_by)):
            lines.add(start(node)[0])
            statement = self._module.tree.statement(node)
            whole = node if hasattr(statement, "body") or hasattr(statement, "cases") else statement
            lines.update((start(whole)[0], end(whole)[0]))
        wanted = {_EVERY_RULE, rule.code.lower(), rule.name}
        return any(wanted & self._by_line.get(line, set()) for line in lines)


def _string_spans(module: Module) -> tuple[list[int], list[int]]:
    """Where strings start, in order, and the furthest end so far. Far cheaper than tokenizing."""
    text = module.text
    strings = [n for n in module.tree.all(ast.Constant) if isinstance(n.value, (str, bytes))]
    # A comment between the parts of one string lies within its span, but not within its value.
    spans = sorted((text.start(n), text.end(n)) for n in strings if "pmap-compat" in str(n.value))
    return [first for first, _ in spans], list(itertools.accumulate((e for _, e in spans), max))
