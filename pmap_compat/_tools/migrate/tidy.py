"""Removes the imports and the helpers that a rewrite has left without a use."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.check.checker import analyse
from pmap_compat._tools.check.fixing import statements
from pmap_compat._tools.check.fixing.from_imports import reimport
from pmap_compat._tools.migrate.project import File, Project
from pmap_compat._tools.source.documents.python_file import PythonFile
from pmap_compat._tools.source.scopes import bound_name
from pmap_compat._tools.source.text import Edit

LEGACY_NAMES = {"jax.pmap", "jax.device_put_replicated", "jax.device_put_sharded"}
# Importing any other module may have an effect on which the program relies.
_INERT = ("flax", "functools", "jax.", "numpy", "pmap_compat")
_BLANK_LINES = re.compile(r"(?:[ \t]*(?:\r\n?|\n))*")


def tidied(
    project: Project, edited: dict[str, bytes], helpers: Collection[str]
) -> dict[str, bytes]:
    """`helpers` names the project's functions whose calls may have been replaced."""
    contents = {name: file.data for name, file in project.files.items()} | edited
    modules = {name: analyse(data) for name, data in contents.items()}
    others = [*project.importers.values()]
    has_changed = True
    while has_changed:  # A helper goes after the last import of it, and its own imports after that.
        has_changed = False
        for name, old in project.files.items():
            elsewhere = [*(module for x, module in modules.items() if x != name), *others]
            edits = list(_unused_imports(old, modules[name], elsewhere))
            edits = edits or list(_unused_helpers(modules[name], elsewhere, helpers))[:1]
            if edits:
                contents[name] = PythonFile(contents[name]).edited(sorted(edits))
                modules[name], has_changed = analyse(contents[name]), True
    return contents


def imports_from(module: Module, stem: str, name: str) -> bool:
    """Whether it may get `name` from a module called `stem`."""
    wanted = re.compile(rf"(^|\.){re.escape(stem)}\.({re.escape(name)}|\*)$")
    dotted = [module.names.imported(alias) for alias in module.tree.all(ast.alias)]
    dotted += [
        module.names.dotted(x) or "" for x in module.tree.all(ast.Attribute) if x.attr == name
    ]
    return any(map(wanted.search, dotted))


def _unused_imports(old: File, new: Module, elsewhere: list[Module]) -> Iterator[Edit]:
    going: dict[Any, dict[ast.alias, str | None]] = defaultdict(dict)
    for alias in new.tree.all(ast.alias):
        name, dotted = bound_name(alias), new.names.imported(alias)
        is_legacy = dotted in LEGACY_NAMES or dotted.startswith("pmap_compat")
        has_lost_its_uses = name in old.scopes.loads and not _mentions(new, name)
        is_shared = any(imports_from(x, old.stem, name) for x in elsewhere)
        if (is_legacy and name not in new.scopes.loads) or (has_lost_its_uses and not is_shared):
            going[new.tree.parents[alias]][alias] = None
    whole = {
        statement
        for statement, aliases in going.items()
        if len(aliases) == len(statement.names)
        and all(new.names.imported(alias).startswith(_INERT) for alias in aliases)
    }
    for statement, aliases in going.items():
        if statement in whole:
            yield _with_its_gap(new, statements.remove(new, statement, whole), len(whole) == 1)
        elif len(aliases) < len(statement.names):
            yield from reimport(new.text, statement, aliases)


def _unused_helpers(
    new: Module, elsewhere: list[Module], helpers: Collection[str]
) -> Iterator[Edit]:
    for function in new.tree.all(ast.FunctionDef):
        name, block = function.name, new.tree.block(function)
        is_plain = not function.decorator_list and len(block) > 1
        if name not in helpers or not is_plain or _mentions(new, name):
            continue
        if not any(_mentions(x, name) or _imports(x, name) for x in elsewhere):
            text = new.text
            start, (end, newline) = (
                text.line_start(text.start(function)),
                text.line_end(text.end(function)),
            )
            yield _with_its_gap(new, Edit(start, end + len(newline)), True)


def _with_its_gap(module: Module, cut: Edit, is_alone: bool) -> Edit:
    """Lines that stood between blank lines take one of those two gaps with them."""
    code = module.text.code
    before = len(code[: cut.start]) - len(code[: cut.start].rstrip())
    gap_before = len(re.findall(r"\r\n?|\n", code[cut.start - before : cut.start])) - 1
    after = _BLANK_LINES.match(code, cut.end)
    if cut.replacement or not is_alone or not after or (gap_before < 1 and cut.start):
        return cut
    if len(re.findall(r"\r\n?|\n", after[0])) > gap_before and cut.start:
        return Edit(cut.start - before + len(module.text.line_end(cut.start - before)[1]), cut.end)
    return Edit(cut.start, after.end())


def _mentions(module: Module, name: str) -> bool:
    """As a variable, an attribute, or a string such as an entry of `__all__`."""
    strings = (x.value for x in module.tree.all(ast.Constant))
    attributes = (x.attr for x in module.tree.all(ast.Attribute) if not _is_library(module, x))
    return name in module.scopes.loads or name in strings or name in attributes


def _is_library(module: Module, attribute: ast.Attribute) -> bool:
    words = (module.names.dotted(attribute) or "").split(".")
    return words[0] in ("jax", "flax", "numpy") or words[-2:-1] == ["spmd"]


def _imports(module: Module, name: str) -> bool:
    aliases = (x for x in module.tree.all(ast.alias) if x.name == name)
    return any(not module.names.imported(x).startswith(("flax.", "spmd.")) for x in aliases)
