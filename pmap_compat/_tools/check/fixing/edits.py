"""From the fixes of one pass to edits that do not overlap."""

from __future__ import annotations

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterable

from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.check.findings import Fix, Reimport, Remove, Respell, UseOurs
from pmap_compat._tools.check.fixing.package_import import PackageImport
from pmap_compat._tools.source import statements
from pmap_compat._tools.source.statements import Import, reimport
from pmap_compat._tools.source.syntax import end, start
from pmap_compat._tools.source.text import Edit

_ECHO = re.compile(r"[\s)]*=")


def can_apply(module: Module, fix: Fix) -> bool:
    """False where the edit would lose a comment, or change what an f-string prints."""
    if isinstance(fix, Reimport):
        return "#" not in module.text.of(fix.node)
    text, node = module.text, fix.node
    spelled = text.of(node)
    if "#" in spelled:
        kept = text.of(fix.argument) if isinstance(fix, UseOurs) and fix.argument else ""
        if spelled.count("#") > kept.count("#"):
            return False
    for child, parent in module.tree.ancestry(node):
        if isinstance(parent, ast.stmt):
            break
        if isinstance(parent, ast.FormattedValue) and _ECHO.match(text.code, text.end(child)):
            return False
        if isinstance(parent, ast.JoinedStr) and sys.version_info < (3, 12):
            # These parsers only estimate where an f-string's expressions are.
            whole = text.of(parent)
            if '"""' in whole or "'''" in whole or not _is_spelled(node, spelled):
                return False
    return True


def _is_spelled(node: ast.AST, spelled: str) -> bool:
    try:
        return ast.dump(ast.parse(spelled, mode="eval").body) == ast.dump(node)
    except (SyntaxError, RecursionError):
        return False


def plan(module: Module, fixes: Iterable[Fix]) -> list[Edit]:
    """A fix that lies inside another is left for the next pass."""
    text, package = module.text, PackageImport(module)
    edits: list[Edit] = []
    moved: dict[ast.AST, dict[ast.alias, str | None]] = defaultdict(dict)
    imports: dict[tuple[ast.stmt, str], None] = {}
    removed: set[ast.stmt] = set()
    done = (0, 0)
    wanted = set(fixes)
    # Dropping an import waits for the other fixes, which may add theirs after it.
    wanted = {f for f in wanted if not (isinstance(f, Reimport) and f.target is None)} or wanted
    for fix in sorted(wanted, key=lambda f: (start(f.node), [-n for n in end(f.node)])):
        if start(fix.node) < done:
            continue
        done = end(fix.node)
        if isinstance(fix, Reimport):
            moved[module.tree.parents[fix.node]][fix.node] = fix.target
        elif isinstance(fix, Remove):
            removed.add(fix.node)
        elif isinstance(fix, Respell):
            edits.append(Edit(text.start(fix.node), text.end(fix.node), fix.spelling))
            imports.update(dict.fromkeys((anchor, fix.module) for anchor in fix.after))
        else:
            edits += _use_ours(module, fix, package.name_for(fix))
    edits += [statements.insert_after(text, anchor, f"import {name}") for anchor, name in imports]
    needs_jax = any(isinstance(fix, Respell) for fix in wanted)
    edits += package.edits(drop_unused=not module.context.is_exporting and not needs_jax)
    for statement, targets in moved.items():
        assert isinstance(statement, Import)
        if len(targets) == len(statement.names) and not any(targets.values()):
            removed.add(statement)
        else:
            edits += reimport(text, statement, targets)
    edits += [
        statements.remove(module.text, module.tree, statement, removed) for statement in removed
    ]
    return sorted(edits, key=lambda edit: edit[:2])


def _use_ours(module: Module, fix: UseOurs, package: str) -> list[Edit]:
    text, name = module.text, f"{package}.{fix.name}"
    first, last = text.start(fix.node), text.end(fix.node)
    if text.code[first - 1 : first].isalnum():  # return(x)[0]
        name = f" {name}"
    if fix.argument is None:
        return [Edit(first, last, name)]
    return [
        Edit(first, text.start(fix.argument), f"{name}("),
        Edit(text.end(fix.argument), last, f"{fix.options})"),
    ]
