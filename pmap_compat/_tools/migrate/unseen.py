"""What the lines that never ran could do, had they run.

Such a line may make or read a value if it names a variable that held one, or calls a function that
took or gave one. A branch that a map's trace never took may change what the map returns.
"""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from pmap_compat._tools.migrate.facts import Facts, Mapped, Seen, is_array
from pmap_compat._tools.migrate.idioms import Idioms
from pmap_compat._tools.migrate.project_files import File, Project
from pmap_compat._tools.trace import probes
from pmap_compat._tools.trace.flow import OTHER, Token

COLLECTIVES = {
    *("all_gather", "all_to_all", "axis_index", "axis_size", "pbroadcast", "pmax", "pmean", "pmin"),
    *("ppermute", "pshuffle", "psum", "psum_scatter", "pswapaxes"),
}
_SEES_ALL_VARIABLES = {"eval", "exec", "globals", "locals", "vars"}


class Unseen:
    def __init__(self, project: Project, facts: Facts, idioms: Idioms) -> None:
        self._project, self._facts, self._idioms = project, facts, idioms
        self._held: dict[ast.AST, set[Seen]] = defaultdict(set)  # by binding
        self._attributes: dict[Any, set[Token]] = defaultdict(set)  # by name
        self._globals: dict[str, set[Seen]] = defaultdict(set)
        self._given: dict[Any, set[Token]] = defaultdict(set)  # what each function returned
        for node, entries in (*facts.seen.items(), *facts.filled.items()):
            if any(seen.token != OTHER for seen in entries):
                self._index(node, entries)
        files = project.files.values()
        classes = [node for file in files for node in file.tree.all(ast.ClassDef)]
        self._methods: dict[Any, list[ast.AST]] = defaultdict(list)  # by name
        for method in (x for node in classes for x in node.body if isinstance(x, ast.FunctionDef)):
            self._methods[method.name].append(method)
        self._stored = {a.attr for f in files for a in f.tree.all(ast.Attribute) if _is_stored(a)}

    def _index(self, node: Any, entries: set[Seen]) -> None:
        file, parent = self._project.home(node), self._project.parent(node)
        tokens = {seen.token for seen in entries}
        bindings = self._bindings(node) if _is_load(node) else [node]
        for binding in bindings:
            self._held[binding] |= entries
            name = getattr(binding, "id", None) or getattr(binding, "name", None)
            if name and file.scopes.scope_of(binding) is file.tree.root:
                self._globals[getattr(binding, "asname", None) or name] |= entries
        if isinstance(node, ast.Attribute):
            self._attributes[node.attr] |= tokens
        for seen in entries:
            for key in seen.path:
                self._attributes[key].add(seen.token)
        is_returned = isinstance(parent, (ast.Return, ast.Yield))
        if is_returned or (isinstance(parent, ast.Lambda) and node is parent.body):
            self._given[file.scopes.function_of(node)] |= tokens

    def _bindings(self, use: ast.Name) -> list[ast.AST]:
        scopes = self._project.home(use).scopes
        return list(scopes.reaching(use) or scopes.binders.get(use.id, []))

    def reached(self) -> Iterator[tuple[ast.AST, set[Token]]]:
        """Each piece of code that was not watched, with the arrays and maps that it could touch."""
        for file in (*self._project.files.values(), *self._project.importers.values()):
            for node in probes.evaluated(file.tree.root):
                if tokens := self._with_functions(self._touched(file, node), node):
                    yield node, tokens

    def possible(self) -> Iterator[tuple[ast.AST, set[Token]]]:
        """Expressions that ran, with the arrays that they could have in a longer run.

        A line that logs at step 0 sees the last loss, or the list of them, before there is one.
        """
        facts = self._facts
        for node in facts.ran - self._idioms.inside:
            entries: set[Seen] = set()
            if isinstance(node, ast.Name) and _is_load(node):
                entries = entries.union(*(facts.seen.get(x, ()) for x in self._bindings(node)))
                entries |= facts.filled.get(node, set())
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
                selves = [x for b in self._bindings(node.value) for x in self._selves(b)]  # type: ignore[arg-type]
                held = (seen for other in selves for seen in self._held.get(other, ()))
                entries = {seen for seen in held if seen.path[:1] == (node.attr,)}
            elif isinstance(getattr(node, "slice", None), ast.Slice) and not facts.seen.get(node):
                entries = facts.seen.get(node.value, set())  # type: ignore[attr-defined]
            if tokens := {seen.token for seen in entries if is_array(seen.token)}:
                yield node, tokens

    def _touched(self, file: File, node: Any) -> set[Token]:
        ran, parent = self._facts.ran, file.tree.parents.get(node)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _SEES_ALL_VARIABLES:
            if ast.unparse(node.func) == "vars" and node.args:
                return set()
            scopes = file.scopes.scope_of(node), file.tree.root
            own = (b for b in self._held if self._project.home(b) is file)
            return _tokens(self._held[b] for b in own if _scope(file, b) in scopes)
        if node in ran or not (probes.is_probed(node) or isinstance(node, ast.Name)):
            return set()
        tokens: set[Token] = set()
        if isinstance(parent, (ast.IfExp, ast.BoolOp)):  # It would stand in for the other side.
            tokens |= self._facts.tokens(parent)
        if isinstance(parent, (ast.Return, ast.Yield)):
            tokens |= self._given[file.scopes.function_of(node)]
        loops = (
            x for _, x in file.tree.ancestry(node) if isinstance(x, (ast.For, ast.comprehension))
        )
        if _is_stored(node) and (loop := next(loops, None)) and node in ast.walk(loop.target):
            tokens = tokens.union(*map(self._facts.tokens, ast.walk(loop.iter)))  # It had no turn.
        if isinstance(node, ast.Name):
            return tokens | self._of_variable(file, node)
        if isinstance(node, ast.Attribute):
            if node.attr in self._stored:
                tokens |= self._attributes[node.attr]
            if self._project.dotted(node.value):  # perhaps a module of the project
                tokens |= self._along(file, node, self._globals[node.attr])
            tokens |= {("code", method) for method in self._methods.get(node.attr, ())}
        return tokens

    def _of_variable(self, file: File, name: ast.Name) -> set[Token]:
        if not _is_load(name):
            is_updated = isinstance(file.tree.parents[name], ast.AugAssign)
            own = file.scopes.binders[name.id] if is_updated else [name]
            return _tokens(self._held[b] for b in own if _scope(file, b) is _scope(file, name))
        bindings = self._bindings(name)
        entries = set().union(*(self._held.get(binding, ()) for binding in bindings))
        if selves := next(filter(None, map(self._selves, bindings)), None):
            if getattr(file.tree.parents[name], "attr", None) in self._methods:
                return set()  # The method's own lines show what it does with the object.
            entries = entries.union(*(self._held.get(other, ()) for other in selves))
        aliases = [b.name for b in bindings if isinstance(b, ast.alias)]
        for imported in aliases if bindings or not file.names.starred else [name.id]:
            entries |= self._globals[imported]
        classes = [b for b in bindings if isinstance(b, ast.ClassDef)]
        makers = [f for c in classes for f in c.body if getattr(f, "name", "") == "__init__"]
        return self._along(file, name, entries) | {("code", maker) for maker in makers}

    def _selves(self, binding: ast.AST) -> list[ast.AST]:
        """For the `self` of a method, that of every method of its class."""
        if getattr(binding, "arg", None) != "self":
            return []
        owner = self._project.parent(self._project.parent(self._project.parent(binding)))
        return [node for node in ast.walk(owner) if getattr(node, "arg", None) == "self"]

    def _along(self, file: File, node: ast.AST, entries: set[Seen]) -> set[Token]:
        """Of a variable's contents, those that `variable.a["b"]` reaches."""
        paths = [(seen.path, seen.token) for seen in entries]
        for child, parent in file.tree.ancestry(node):
            is_item = isinstance(parent, ast.Subscript) and child is parent.value
            key = getattr(parent.slice, "value", None) if is_item else getattr(parent, "attr", None)  # type: ignore[attr-defined]
            is_constant = not is_item or isinstance(parent.slice, ast.Constant)  # type: ignore[attr-defined]
            inner = [(path[1:], token) for path, token in paths if path[:1] == (key,)]
            if not inner or not is_constant:
                break
            paths = inner
        return {token for _, token in paths}

    def _with_functions(self, tokens: set[Token], node: ast.AST) -> set[Token]:
        """A call of a function gives its parameters other values, and reads what it returns."""
        pending, found = list(tokens), set(tokens)
        for kind, function, *_ in (token for token in pending if len(token) > 1):
            if kind == "code" and function not in self._idioms.helpers:
                parameters = (x for x in ast.walk(function.args) if isinstance(x, ast.arg))
                more = set().union(*(self._facts.tokens(x) for x in parameters if x.arg != "self"))
                if not (("code", function) in tokens and self._is_called_for_effect(node)):
                    more |= self._given[function]
                pending += more - found
                found |= more
        return {token for token in found if token[0] in ("at", "result", "map")}

    def _is_called_for_effect(self, node: ast.AST) -> bool:
        call = self._project.home(node).tree.call_of(node)
        return call is not None and isinstance(self._project.parent(call), ast.Expr)

    def one_sided_branches(self, mapped: Mapped) -> list[ast.AST]:
        """The branches in the map's body that went only one way. Mere checks are left out."""
        traced = self._facts.traced[mapped.site].items()
        branches = [node for node, ways in traced if ways in ({True}, {False})]
        return sorted((x for x in branches if not _is_check(x)), key=self._project.place)

    def doubt(self, mapped: Mapped) -> ast.AST | None:
        """A branch whose other side could make the rows of a result differ."""
        has_statics = any(signature.static for signature, _ in mapped.traces)
        for branch in self.one_sided_branches(mapped):
            function = self._project.home(branch).scopes.function_of(branch)
            leaves_early = any(isinstance(x, ast.Return) for x in ast.walk(branch))
            unrun = [
                x for x in ast.walk(branch) if probes.is_probed(x) and x not in self._facts.ran
            ]
            # Noise matters beside the collectives. In a model, it passes through them.
            is_top = getattr(function, "name", "") == mapped.name.rpartition(".")[2]
            draws = (is_top or self._communicates(function or branch)) and any(
                self._project.dotted(x).startswith("jax.random.") for x in unrun
            )
            is_chosen = has_statics and self._has_variable(branch.test)  # type: ignore[attr-defined]
            if is_chosen or draws or self._communicates((leaves_early and function) or branch):
                return branch
        return None

    def _has_variable(self, test: ast.AST) -> bool:
        """Whether it reads what a static argument may have set; `self` holds settings."""
        file = self._project.home(test)
        names = (x for x in ast.walk(test) if isinstance(x, ast.Name) and x.id != "self")
        return any(file.scopes.owner(x.id, x) not in (None, file.tree.root) for x in names)

    def _communicates(self, code: ast.AST) -> bool:
        return bool(_words(code) & self._communicating)

    @functools.cached_property
    def _communicating(self) -> set[str]:
        """The names of the collectives, and of the project's functions that lead to one."""
        functions = [
            f for file in self._project.files.values() for f in file.tree.all(ast.FunctionDef)
        ]
        words, known = {f: _words(f) for f in functions}, {*COLLECTIVES, "axis_name"}
        while more := {f.name for f in functions if words[f] & known} - known:
            known |= more
        return known

    def lines(self) -> dict[str, list[tuple[int, int]]]:
        """For each file of the program, the ranges of lines whose statements never ran."""
        found = {
            name: list(self._gaps(file.tree.root)) for name, file in self._project.files.items()
        }
        return {name: gaps for name, gaps in sorted(found.items()) if gaps}

    def _gaps(self, owner: ast.AST) -> Iterator[tuple[int, int]]:
        start = end = None
        for node in ast.iter_child_nodes(owner):
            if not isinstance(node, (ast.stmt, ast.ExceptHandler, ast.match_case)):
                continue
            parts = [
                x for x in probes.evaluated(node) if probes.is_probed(x) or x in self._facts.ran
            ]
            if parts and self._facts.ran.isdisjoint(parts) and not isinstance(node, ast.match_case):
                start, end = start or node.lineno, node.end_lineno
            elif parts:
                if start and end:
                    yield start, end
                start = None
                yield from self._gaps(node)
        if start and end:
            yield start, end


def _is_load(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _scope(file: File, binding: Any) -> ast.AST | None:
    if isinstance(binding, ast.arg):
        return file.tree.parents[file.tree.parents[binding]]
    name = getattr(binding, "id", None)
    return file.scopes.owner(name, binding) if name else file.scopes.scope_of(binding)


def _tokens(groups: Iterable[set[Seen]]) -> set[Token]:
    return {seen.token for group in groups for seen in group}


def _is_check(branch: Any) -> bool:
    """Whether one of its sides only raises an error."""
    sides = (branch.body, branch.orelse) if isinstance(branch, ast.If) else ()
    return any(len(side) == 1 and isinstance(side[0], ast.Raise) for side in sides)


def _words(code: ast.AST) -> set[str]:
    words = {getattr(x, field, None) for x in ast.walk(code) for field in ("id", "attr", "arg")}
    return {"axis_name" if word.endswith("axis_name") else word for word in words if word}
