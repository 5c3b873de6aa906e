"""Collects the edits to one file, and adds the imports that they need."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from collections.abc import Sequence
from typing import Any

from pmap_compat._tools.migrate.project_files import File
from pmap_compat._tools.source import statements
from pmap_compat._tools.source.syntax import start
from pmap_compat._tools.source.text import LINE_END, Edit

_ATOMS = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant, ast.Tuple, ast.List),
    *(ast.Dict, ast.ListComp, ast.DictComp),
)
_HELPERS_NAMES = {"BATCH", "REPLICATED", "ROWS"}
_WIDTH = 100


class Editor:
    def __init__(self, file: File, helper: str) -> None:
        self.file, self._text, self._helper = file, file.text, helper
        self.used: set[str] = set()  # of the helper's names
        self._edits: list[Edit] = []
        self._imports: dict[str, None] = {}
        self._from_helper: set[str] = set()
        self._bare: dict[ast.AST, ast.AST] = {}  # expressions that have become their operand
        self._removed: set[ast.stmt] = set()
        self.settings: list[str] = []  # statements that follow the imports
        self.newline = (LINE_END.search(self._text.code) or "\n")[0]

    def helpers(self, name: str) -> str:
        """What this file is to call one of the helper's names."""
        self.used.add(name)
        scopes = self.file.scopes
        homes = map(scopes.scope_of, scopes.binders.get(name, ()))
        if name in scopes.loads or any(not isinstance(home, ast.ClassDef) for home in homes):
            module = self._helper.rpartition(".")[2]
            package = self._helper.rpartition(".")[0]
            self._imports[f"from {package} import {module}" if package else f"import {module}"] = (
                None
            )
            return f"{module}.{name}"
        self._from_helper.add(name)
        return name

    def axes(self, spelled: str) -> str:
        """The same for the helper's names in an `in_axes`, outside its strings."""
        words = "|".join(_HELPERS_NAMES)
        pattern = rf""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|({words})"""
        return re.sub(pattern, lambda m: self.helpers(m[1]) if m[1] else m[0], spelled)

    def imported(self, dotted: str) -> str:
        """What this file is to call a function of a module, such as `jax.jit`."""
        aliases = [x for x in self.file.tree.all(ast.alias) if self._is_at_top(x)]
        for alias in sorted(aliases, key=lambda x: -len(self.file.names.imported(x))):
            known, name = self.file.names.imported(alias), alias.asname or alias.name.split(".")[0]
            is_unique = len({*map(self._meaning, self.file.scopes.binders[name])}) == 1
            if is_unique and f"{dotted}.".startswith(f"{known}."):
                return name + dotted.removeprefix(known)
        module, _, name = dotted.rpartition(".")
        if module.startswith("flax"):
            self._imports[f"from {module} import {name}"] = None
            return name
        self._imports[f"import {dotted.partition('.')[0]}"] = None
        return dotted

    def _meaning(self, binder: ast.AST) -> object:
        return self.file.names.imported(binder) if isinstance(binder, ast.alias) else binder

    def _is_at_top(self, node: ast.AST) -> bool:
        return self.file.tree.parents[self.file.tree.statement(node)] is self.file.tree.root

    def export(self, name: str, alias: str) -> None:
        """Bind one of the helper's names to `alias`, which other files import from this one."""
        self.used.add(name)
        self._from_helper.add(f"{name} as {alias}")

    def replace(self, node: ast.AST, code: str) -> None:
        self._edits.append(Edit(self._text.start(node), self._text.end(node), code))

    def remove(self, statement: ast.stmt) -> None:
        self._removed.add(statement)

    def reduce_to(self, node: ast.AST, operand: ast.AST, before: str = "", after: str = "") -> None:
        """Replace `node` by `operand`, which lies within it, between `before` and `after`."""
        text = self._text
        if not before:
            self._bare[node] = operand
            if not isinstance(operand, _ATOMS) or _needs_brackets(text.of(operand)):
                before, after = "(", ")"
                parent = self.file.tree.parents[node]
                is_alone = isinstance(
                    parent, (ast.Assign, ast.Return, ast.Tuple, ast.Call, ast.Dict)
                )
                if is_alone and getattr(parent, "func", None) is not node:
                    before, after = ("(", ")") if _needs_brackets(text.of(operand)) else ("", "")
        self._keep_comments(node, operand)
        self._edits.append(Edit(text.start(node), text.start(operand), before))
        self._edits.append(Edit(text.end(operand), text.end(node), after))

    def _keep_comments(self, node: ast.AST, operand: ast.AST) -> None:
        """Those in the parts that go move above the statement."""
        text = self._text
        code = text.code[text.start(node) : text.start(operand)] + "_"
        code += text.code[text.end(operand) : text.end(node)]
        if "#" in code:
            begin = text.start(self.file.tree.statement(node))
            margin = text.code[text.line_start(begin) : begin]
            tokens = tokenize.generate_tokens(io.StringIO(f"({code})", newline=None).readline)
            comments = [token.string for token in tokens if token.type == tokenize.COMMENT]
            if not margin.strip():
                lines = "".join(f"{margin}{comment}{self.newline}" for comment in comments)
                self._edits.append(Edit(begin - len(margin), begin - len(margin), lines))

    def drop_first_index(self, node: Any) -> None:
        """`x[0, i]` becomes `x[i]`."""
        first, second = map(self._text.start, node.slice.elts[:2])
        self._edits.append(Edit(first, second))

    def drop_keyword(self, call: ast.Call, keyword: ast.keyword) -> None:
        """It goes with the comma before it."""
        comma = self._text.code.rindex(",", self._text.start(call), self._text.start(keyword))
        self._edits.append(Edit(comma, self._text.end(keyword)))

    def set_keywords(self, call: ast.Call, values: dict[str, str]) -> None:
        text, values = self._text, dict(values)
        for keyword in call.keywords:
            if keyword.arg in values:
                self.replace(keyword.value, values.pop(keyword.arg))
        if not (new := [f"{name}={value}" for name, value in values.items()]):
            return
        given: list[Any] = sorted([*call.args, *call.keywords], key=start)
        first, last = given[0], given[-1]
        closing = text.end(call) - 1
        gap = re.sub(r"#[^\r\n]*", lambda m: " " * len(m[0]), text.code[text.end(last) : closing])
        end = text.end(last) + gap.rfind(")") + 1  # past the brackets of `(a if b else c)`
        line = text.code[text.line_start(end) : text.line_end(end)[0]]
        if len(line) + len(", ".join(["", *new])) <= _WIDTH:
            self._edits.append(Edit(end, end, ", ".join(["", *new])))
            return
        indent = line[: len(line) - len(line.lstrip())]
        inner = (
            indent if last.lineno > call.lineno else indent + ("\t" if "\t" in indent else "    ")
        )
        fits = len(inner + ", ".join(new)) < _WIDTH
        added = "".join(f",{self.newline}{inner}{x}" for x in ([", ".join(new)] if fits else new))
        opening = text.start(first)
        aligned = " " * (opening - text.line_start(opening)) + ", ".join(new)
        if call.lineno == call.end_lineno and len(aligned) + text.line_end(end)[0] - end <= _WIDTH:
            self._edits.append(Edit(end, end, f",{self.newline}{aligned}"))
        elif call.lineno == call.end_lineno and text.code[opening - 1] == "(":
            self._edits.append(Edit(opening, opening, self.newline + inner))
            self._edits.append(Edit(end, closing, f"{added},{self.newline}{indent}"))
        else:
            self._edits.append(Edit(end, end, added))

    def edits(self) -> list[Edit]:
        """In order. An edit within a part that goes is left out."""
        for statement in {self.file.tree.statement(node) for node in self._bare}:
            targets = [*map(self._spelled, getattr(statement, "targets", ()))]
            if isinstance(statement, ast.Assign) and targets == [self._spelled(statement.value)]:
                self._removed.add(statement)
        removals = [
            statements.remove(self.file.text, self.file.tree, x, self._removed)
            for x in self._removed
        ]
        kept: list[Edit] = []
        # At one offset, an insertion comes first, and of two cuts the longer one.
        pending = [*self._edits, *removals, *self._import_edits()]
        for edit in sorted(pending, key=lambda e: (e.start, e.end > e.start, -e.end)):
            if edit != (edit.start, edit.start, "") and (not kept or edit.start >= kept[-1].end):
                kept.append(edit)
        return kept

    def _spelled(self, node: ast.AST) -> object:
        if isinstance(node, ast.Tuple):
            return [*map(self._spelled, node.elts)]
        return self._spelled(self._bare[node]) if node in self._bare else ast.unparse(node)

    def _import_edits(self) -> list[Edit]:
        ours = [x for x in self._imports if self._helper.rpartition(".")[2] in x.split()]
        if self._from_helper:
            ours.append(f"from {self._helper} import {', '.join(sorted(self._from_helper))}")
        others = [x for x in self._imports if x not in ours]
        if not (ours or others or self.settings):
            return []
        if not (anchors := self._anchors()):
            return [
                statements.insert_at_top(self.file.text, self.file.tree, x)
                for x in (*others, *ours, *self.settings)
            ]
        edits = []
        for anchor in anchors:
            is_apart = self._is_at_top(anchor) and not self._imports_from_project(anchor)
            lines = [*others, *[""] * bool(ours and is_apart), *ours]
            for line in [*lines, *[""] * bool(self.settings), *self.settings]:
                edit = statements.insert_after(self._text, anchor, line)
                edits.append(edit if line else edit._replace(replacement=self._blank(edit)))
        return edits

    def _blank(self, edit: Edit) -> str:
        return "" if edit.replacement.startswith(";") else self.newline

    def _imports_from_project(self, statement: Any) -> bool:
        near = self.file.path.with_name(_package(statement))
        return (
            bool(getattr(statement, "level", 0))
            or near.is_dir()
            or near.with_suffix(".py").exists()
        )

    def _anchors(self) -> Sequence[ast.stmt]:
        """The statements to import after. JAX's own import, which reads settings, stays first."""
        tree, names = self.file.tree, self.file.names
        related = ("jax", "flax", "pmap_compat")
        aliases = [x for x in tree.all(ast.alias) if names.imported(x).split(".")[0] in related]
        found = sorted({tree.statement(alias) for alias in aliases}, key=start)
        imports = [x for x in tree.root.body if isinstance(x, (ast.Import, ast.ImportFrom))]
        top = [statement for statement in found if self._is_at_top(statement)]
        if found and not top:
            return found
        # The helper's package may come within reach only later, as after `sys.path.insert`.
        package = self._helper.rpartition(".")[0]
        ours = [x for x in imports if package and package == _package(x)]
        if not (last := max([*top[:1], *ours[:1]] or imports[:1], key=start, default=None)):
            return []
        for following in tree.root.body[tree.root.body.index(last) + 1 :]:
            if following not in imports:
                break
            last = following
        return [last]


def _package(statement: Any) -> str:
    return (getattr(statement, "module", None) or statement.names[0].name).partition(".")[0]


def _needs_brackets(code: str) -> bool:
    """Whether it was valid only within the brackets around it, as one on several lines may be."""
    try:
        return isinstance(ast.parse(code, mode="eval").body, ast.Tuple) and code[0] != "("
    except SyntaxError:
        return True
