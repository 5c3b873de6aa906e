"""Checks, and in memory fixes, the contents of one file."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from pmap_compat._tools.check.analysis.module import Context, Module
from pmap_compat._tools.check.findings import Finding, Match, Rule
from pmap_compat._tools.check.fixing.edits import can_apply, plan
from pmap_compat._tools.check.rules import RULES
from pmap_compat._tools.check.suppression import Suppressions
from pmap_compat._tools.source.document import Document, PythonFile, is_notebook
from pmap_compat._tools.source.notebook import Notebook
from pmap_compat._tools.source.text import SourceError, moved, parse

_ALONE = Context()
_MOST_PASSES = 20  # one for each level at which fixes lie inside one another


class _Scan:
    def __init__(self, path: Path, data: bytes, codes: Collection[str], context: Context) -> None:
        self.document: Document = Notebook(data) if is_notebook(path) else PythonFile(data)
        root = parse(self.document.text.code)
        self.matches: list[tuple[Rule, Match]] = []
        is_exporting = is_notebook(path) or path.name == "__init__.py"
        self.module = module = Module(
            self.document.text, root, context._replace(is_exporting=is_exporting)
        )
        suppressions, ignored_fixes, found = Suppressions(module), set(), []
        for rule in (rule for rule in RULES.values() if rule.code in codes):
            for match in rule.find(module):
                if suppressions.covers(rule, match):
                    ignored_fixes.add(match.fix)  # an import's fix would reach this use too
                else:
                    found.append((rule, match))
        for rule, match in found:
            if match.fix and (match.fix in ignored_fixes or not can_apply(module, match.fix)):
                match = match._replace(fix=None)
            self.matches.append((rule, match))

    def findings(self) -> list[Finding]:
        findings = {
            Finding(
                rule,
                self.document.locate(self.document.text.start(match.node)),
                match.changed,
                match.advice,
                ("safe" if match.safe else "unsafe") if match.fix else None,
            ): None
            for rule, match in self.matches
        }
        return sorted(findings, key=lambda f: (f.location.cell or 0, f.location[:2], f.rule.code))


@contextlib.contextmanager
def _paused_collector() -> Iterator[None]:
    """A syntax tree is many objects and no garbage, so collecting while it grows is waste."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    except RecursionError:
        raise SourceError("too deeply nested to analyse") from None
    finally:
        if was_enabled:
            gc.enable()


def analyse(data: bytes, context: Context = _ALONE) -> Module:
    """Of a Python file, for questions that no rule asks."""
    with _paused_collector():
        text = PythonFile(data).text
        return Module(text, parse(text.code), context)


def check(
    path: Path, data: bytes, codes: Collection[str], context: Context = _ALONE
) -> list[Finding]:
    with _paused_collector():
        return _Scan(path, data, codes, context).findings()


def fix(
    path: Path, data: bytes, codes: Collection[str], context: Context = _ALONE, *, unsafe: bool
) -> tuple[bytes, int, list[Finding]]:
    """The fixed contents, which have been parsed again; how many findings went; those left."""
    with _paused_collector():
        scan = _Scan(path, data, codes, context)
        found = len(scan.findings())
        for _ in range(_MOST_PASSES):
            fixes = [m.fix for _, m in scan.matches if m.fix and (m.safe or unsafe)]
            if not fixes:
                left = scan.findings()
                return data, max(found - len(left), 0), left
            edits = plan(scan.module, fixes)
            if any(before.end > after.start for before, after in itertools.pairwise(edits)):
                raise SourceError("not fixed: two fixes overlap; make one of them by hand")
            data = scan.document.edited(edits)
            context = context._replace(reads=frozenset(moved(context.reads, edits)))
            try:
                scan = _Scan(path, data, codes, context)
            except SourceError as error:
                raise SourceError(f"not fixed: the result would be broken ({error})") from None
    raise SourceError(f"not fixed: its fixes lie more than {_MOST_PASSES} deep in one another")
