"""Removes the imports and the helpers that a rewrite has left without a use."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.check.checker import analyse
from pmap_compat._tools.migrate.idioms import Idioms
from pmap_compat._tools.migrate.project_files import LIBRARIES, File, Project
from pmap_compat._tools.source import statements
from pmap_compat._tools.source.document import PythonFile
from pmap_compat._tools.source.scopes import bound_name
from pmap_compat._tools.source.statements import reimport
from pmap_compat._tools.source.text import Edit

_LEGACY_NAMES = {"jax.pmap", "jax.device_put_replicated", "jax.device_put_sharded"}
# Importing any other module may have an effect on which the program relies.
_INERT = ("flax", "functools", "jax.", "numpy", "pmap_compat")
_BLANK_LINES = re.compile(r"(?:[ \t]*(?:\r\n?|\n))*")


def dead_helpers(project: Project, idioms: Idioms, replaced: set[ast.AST]) -> list[ast.FunctionDef]:
    """The project's helpers whose every use has been replaced, or lies in another such helper."""
    uses = _uses_by_name(project)
    pending = [
        x
        for x in idioms.helpers - idioms.inside
        if isinstance(x, ast.FunctionDef) and uses[x.name] and not x.decorator_list
        if len(project.home(x).scopes.binders[x.name]) == 1
    ]
    dead: list[ast.FunctionDef] = []
    while found := [x for x in pending if x not in dead and replaced.issuperset(uses[x.name])]:
        dead += found
        replaced = replaced.union(*map(ast.walk, found))
    return dead


def _uses_by_name(project: Project) -> dict[object, list[ast.AST]]:
    uses: dict[object, list[ast.AST]] = defaultdict(list)
    for file in project.with_importers():
        for kind, field in ((ast.Name, "id"), (ast.Attribute, "attr"), (ast.Constant, "value")):
            for node in file.tree.all(kind):
                if not project.dotted(node).startswith(LIBRARIES):
                    uses[getattr(node, field)].append(node)
        for alias in file.tree.all(ast.alias):
            if alias.asname or file.name in project.importers:
                uses[alias.name].append(alias)
    return uses


def tidied(
    project: Project, edited: dict[str, bytes], dead: Collection[ast.FunctionDef]
) -> dict[str, bytes]:
    """`dead` has the project's helpers whose calls have all been replaced."""
    contents = {name: file.data for name, file in project.files.items()} | edited
    for function in dead:
        name = project.home(function).name
        contents[name] = _edited(contents[name], [_cut_out(analyse(contents[name]), function.name)])
    modules = {name: analyse(data) for name, data in contents.items()}
    gone = {f"{project.home(function).stem}.{function.name}" for function in dead}
    for name, old in project.files.items():
        elsewhere = [
            *(x for other, x in modules.items() if other != name),
            *project.importers.values(),
        ]
        if edits := list(_unused_imports(old, modules[name], elsewhere, gone)):
            contents[name] = _edited(contents[name], edits)
    return contents


def _edited(data: bytes, edits: list[Edit]) -> bytes:
    return PythonFile(data).edited(sorted(edits))


def imports_from(module: Module, stem: str, name: str) -> bool:
    """Whether it may get `name` from a module called `stem`."""
    wanted = re.compile(rf"(^|\.){re.escape(stem)}\.({re.escape(name)}|\*)$")
    dotted = [module.names.imported(alias) for alias in module.tree.all(ast.alias)]
    dotted += [
        module.names.dotted(x) or "" for x in module.tree.all(ast.Attribute) if x.attr == name
    ]
    return any(map(wanted.search, dotted))


def _unused_imports(
    old: File, new: Module, elsewhere: list[Module], gone: set[str]
) -> Iterator[Edit]:
    going: dict[Any, dict[ast.alias, str | None]] = defaultdict(dict)
    for alias in new.tree.all(ast.alias):
        name, dotted = bound_name(alias), new.names.imported(alias)
        is_legacy = dotted in _LEGACY_NAMES or dotted.startswith("pmap_compat")
        is_legacy |= ".".join(dotted.split(".")[-2:]) in gone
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
            yield _with_its_gap(
                new, statements.remove(new.text, new.tree, statement, whole), len(whole) == 1
            )
        elif len(aliases) < len(statement.names):
            yield from reimport(new.text, statement, aliases)
        elif any(f".{new.names.imported(x)}".endswith(f".{y}") for x in aliases for y in gone):
            package = "." * statement.level + statement.module.rpartition(".")[0]
            module = statement.module.rpartition(".")[2]
            code = f"from {package} import {module}" if package else f"import {module}"
            yield Edit(new.text.start(statement), new.text.end(statement), code)


def _cut_out(module: Module, name: str) -> Edit:
    text = module.text
    (function,) = (x for x in module.tree.all(ast.FunctionDef) if x.name == name)
    is_alone = len(module.tree.block(function)) == 1
    if is_alone and module.tree.parents[function] is not module.tree.root:
        return Edit(text.start(function), text.end(function), "pass")
    end, newline = text.line_end(text.end(function))
    lines = Edit(text.line_start(text.start(function)), end + len(newline))
    return _with_its_gap(module, lines, is_alone=True)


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
    """As a variable, or as a string such as an entry of `__all__`."""
    return name in module.scopes.loads or name in (x.value for x in module.tree.all(ast.Constant))
