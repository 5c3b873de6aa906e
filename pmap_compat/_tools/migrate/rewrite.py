"""From a solution to the new contents of the project's files."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

from pmap_compat._tools.check.checker import analyse, fix
from pmap_compat._tools.migrate import axes, tidy
from pmap_compat._tools.migrate.axes import BATCH, REPLICATED, ROWS
from pmap_compat._tools.migrate.classes import Reader, is_decorator
from pmap_compat._tools.migrate.editor import Editor
from pmap_compat._tools.migrate.facts import Facts
from pmap_compat._tools.migrate.helper import JIT, helper_source
from pmap_compat._tools.migrate.helper_needs import helper_features, helper_place
from pmap_compat._tools.migrate.idioms import TO_HOST, Idiom, without_first_size
from pmap_compat._tools.migrate.plain_jit import JIT_KEYWORDS, PMAPS, REDUCTIONS
from pmap_compat._tools.migrate.project_files import File, Project
from pmap_compat._tools.migrate.solution import Solution
from pmap_compat._tools.migrate.value_uses import Use
from pmap_compat._tools.source.changes import Change
from pmap_compat._tools.source.syntax import start
from pmap_compat._tools.source.text import Edit, SourceError
from pmap_compat._tools.trace.flow import Token

# The helper's function that does what each of these did, leading axis and all.
STAND_INS = {
    **dict.fromkeys(PMAPS, "sharded"),
    **dict.fromkeys(("jax.device_put_sharded", "pmap_compat.device_put_sharded"), "stack_rows"),
    **dict.fromkeys(
        ("jax.device_put_replicated", "pmap_compat.device_put_replicated"), "copy_rows"
    ),
    "pmap_compat.replicate": "copy_rows",
    "pmap_compat.unreplicate": "unreplicate",
    "pmap_compat.shard": "split_rows",
    "pmap_compat.unshard": "merge_rows",
}
# Flax's helpers stay, unless the installed Flax builds them on what JAX has removed.
_FOR_OLD_FLAX = {
    "flax.jax_utils.replicate": "copy_rows",
    "flax.jax_utils.prefetch_to_device": "prefetch",
}
_IDLE_KEYWORDS = {"global_arg_shapes", "oversubscribe", "rows_at_once"}  # They change no result.
# These copy a value to the host, or turn it into text.
_CONSUMERS = {"bool", "float", "int", "print", "str", *TO_HOST, "numpy.array"}


class Rewrite(NamedTuple):
    target: str
    solution: Solution | None  # None keeps every value as rows
    changes: list[Change]
    module: str  # the helper's
    edits: dict[str, list[Edit]]  # by file, before tidying
    edited: dict[ast.AST, set[Token]]  # each maker and reader that changed, with its values


class Rewriter:
    def __init__(
        self,
        project: Project,
        facts: Facts,
        loaded: dict[str, str],
        solution: Solution | None,
        target: str,
    ) -> None:
        """`loaded` has the module name of each file that the run loaded, the script first."""
        self._project, self._facts, self._loaded = project, facts, loaded
        self._solution, self._target = solution, target
        self._path, self._module = helper_place(project, loaded)
        self._editors = {name: Editor(file, self._module) for name, file in project.files.items()}
        self._done: set[ast.AST] = set()  # what an edit has replaced
        self._edited: dict[ast.AST, set[Token]] = {}

    def rewrite(self, old_defaults: list[str]) -> Rewrite:
        dead: list[ast.FunctionDef] = []
        if solution := self._solution:
            for node, (idiom, leaves) in solution.classes.makers.items():
                self._edit_maker(solution, node, idiom, leaves)
            # Two of them may be one expression, which got there by different values.
            for reader in {(r.node, r.operand): r for r in solution.classes.readers}.values():
                self._edit_reader(solution, reader)
            for site in solution.classes.inputs:
                if self._target == JIT:
                    self._to_jit(site)
                else:
                    self._give_axes(solution, site)
            dead = tidy.dead_helpers(self._project, solution.classes.idioms, self._done)
            self._done.update(node for function in dead for node in ast.walk(function))
        for editor in self._editors.values():
            self._swap_names(editor)
        self._set_defaults(old_defaults)
        edits = {name: editor.edits() for name, editor in self._editors.items()}
        return Rewrite(
            self._target, solution, self._changes(edits, dead), self._module, edits, self._edited
        )

    def _changes(self, edits: dict[str, list[Edit]], dead: list[ast.FunctionDef]) -> list[Change]:
        files = self._project.files
        contents = {name: files[name].document.edited(own) for name, own in edits.items() if own}
        changes = []
        for name, data in tidy.tidied(self._project, contents, dead).items():
            file = files[name]
            data = fix(file.path, data, {"PM011", "PM012"}, file.context, unsafe=False)[0]
            data = fix(file.path, data, {"PM005"}, file.context, unsafe=True)[0]
            _refuse_leftovers(name, data)
            if data != file.data:
                changes.append(Change(file.path, file.data, data))
        if used := {name for editor in self._editors.values() for name in editor.used}:
            wanted = used | set(helper_features(self._project, self._facts))
            newline = self._editors[next(iter(self._loaded))].newline
            source = helper_source(self._target, wanted).replace("\n", newline)
            changes.append(Change(self._project.root / self._path, None, source.encode()))
        return changes

    def _editor(self, node: ast.AST) -> Editor:
        return self._editors[self._project.home(node).name]

    def _reduce(self, node: ast.AST, operand: ast.AST, before: str = "", after: str = "") -> None:
        self._done |= set(ast.walk(node)) - set(ast.walk(operand))
        self._editor(node).reduce_to(node, operand, before, after)

    def _edit_maker(self, solution: Solution, node: Any, idiom: Idiom, leaves: Any) -> None:
        editor, roles = self._editor(node), solution.roles(leaves)
        kinds = set(roles.values())
        if kinds == {ROWS}:
            return
        self._edited[node] = set(leaves.values())
        if not idiom.operands:  # as `jnp.zeros((n, 3))`
            editor.replace(node.args[0], without_first_size(self._project, node.args[0]) or "")
            self._reduce(node, node, f"{editor.helpers('replicate')}(", ")")
        elif kinds == {BATCH} and self._target == JIT:
            self._reduce(node, idiom.operands[0], f"{editor.helpers('shard')}(", ")")
        elif kinds == {BATCH}:
            self._reduce(node, idiom.operands[0])
        else:
            mixed = "" if kinds == {REPLICATED} else f", axes={editor.axes(axes.spelled(roles))}"
            self._reduce(node, idiom.operands[0], f"{editor.helpers('replicate')}(", f"{mixed})")

    def _edit_reader(self, solution: Solution, reader: Reader) -> None:
        use, operand, node, leaves, _ = reader
        editor, roles = self._editor(node), solution.roles(leaves)
        if set(roles.values()) == {ROWS} or use is Use.REDUCES or operand in self._done:
            return
        self._edited[node] = set(leaves.values())
        if use is Use.READS:
            self._give_rows(editor, operand, operand)
        elif use is Use.STACKS:
            stack = editor.imported("flax.training.common_utils.stack_forest")
            self._reduce(node, operand, f"{stack}({editor.imported('jax.device_get')}(", "))")
        elif isinstance(getattr(node, "slice", None), ast.Tuple):
            editor.drop_first_index(node)
        else:
            self._take_row(solution, reader, roles)

    def _take_row(self, solution: Solution, reader: Reader, roles: axes.Roles) -> None:
        _, operand, node, _, rows = reader
        editor, idiom = self._editor(node), solution.classes.idioms.at(node)
        before = after = ""
        if len(set(roles.values())) > 1:
            before = f"{editor.helpers('unreplicate')}("
            after = f", {editor.axes(axes.spelled(roles))})"
        elif not (idiom and idiom.to_host) and self._may_outlive(solution, reader):
            copy = editor.imported("jax.numpy.copy")
            is_tree = set(roles) != {()} or not self._facts.is_bare(operand)
            before = f"{editor.imported('jax.tree.map')}({copy}, " if is_tree else f"{copy}("
            after = ")"
        if idiom and idiom.to_host:
            before, after = f"{editor.imported('jax.device_get')}({before}", f"{after})"
        for row in rows:
            self._reduce(row, row.value)  # type: ignore[attr-defined]
        if before or not rows:
            self._reduce(operand if rows else node, operand, before, after)

    def _may_outlive(self, solution: Solution, reader: Reader) -> bool:
        """Whether a call may donate the value while the row, which was a copy, is still in use."""
        leader = solution.classes.leader
        donated = {
            leader(("input", mapped.site, leaf.path))
            for mapped in self._facts.maps
            for signature, _ in mapped.traces
            for leaf in signature.inputs
            if not leaf.is_keyword and leaf.path[1] in signature.donated
        }
        if donated.isdisjoint(map(leader, reader.leaves.values())):
            return False
        file, node = self._project.home(reader.node), reader.node
        while isinstance(parent := file.tree.parents[node], (ast.Attribute, ast.Subscript)):
            node = parent
        called = getattr(parent, "func", None)
        name = called and (file.names.dotted(called) or getattr(called, "id", None))
        is_consumed = name in _CONSUMERS or isinstance(parent, ast.FormattedValue)
        is_converted = called is node and node.attr in ("item", "tolist")  # type: ignore[attr-defined]
        return not (is_consumed or is_converted or _is_last_use(file, reader.operand))

    def _give_rows(self, editor: Editor, node: ast.AST, operand: ast.AST) -> None:
        if self._target == JIT:
            self._reduce(node, operand, f"{editor.helpers('copy_rows')}(", ")")
        else:
            ending = f", axes={editor.helpers(ROWS)})"
            self._reduce(node, operand, f"{editor.helpers('replicate')}(", ending)

    def _give_axes(self, solution: Solution, site: Any) -> None:
        values = {}
        ports = {"in_axes": solution.classes.inputs, "out_axes": solution.classes.outputs}
        for name, roles in zip(ports, _site_roles(solution, self._facts, site)):
            if set(solution.roles(ports[name][site]).values()) - {ROWS}:
                values[name] = self._editor(site).axes(axes.spelled(roles))
        if not values:
            return
        editor = self._editor(site)
        is_partial = self._project.dotted(getattr(site, "func", site)) == "functools.partial"
        if is_partial or not is_decorator(self._project, site):
            editor.set_keywords(site, values)
        else:
            keywords = "".join(f", {name}={value}" for name, value in values.items())
            editor.reduce_to(site, site, f"{editor.imported('functools.partial')}(", f"{keywords})")

    def _to_jit(self, site: Any) -> None:
        editor, text = self._editor(site), self._project.home(site).text
        jit, keywords = editor.imported("jax.jit"), getattr(site, "keywords", [])
        kept = [
            f", {JIT_KEYWORDS[k.arg]}={text.of(k.value)}" for k in keywords if k.arg in JIT_KEYWORDS
        ]
        if not is_decorator(self._project, site):
            self._reduce(site, site.args[0], f"{jit}(", f"{''.join(kept)})")
        else:
            self._done |= set(ast.walk(site))
            editor.replace(site, f"{text.of(site.func)}({jit}{''.join(kept)})" if kept else jit)

    def _swap_names(self, editor: Editor) -> None:
        file = editor.file
        for call in file.names.calls(REDUCTIONS) if self._target == JIT else ():
            self._reduce(call, call.args[0])
        for call in file.names.calls({"pmap_compat.install"}):
            if isinstance(statement := file.tree.parents[call], ast.Expr):
                editor.remove(statement)
        others = [other for other in self._project.with_importers() if other is not file]
        stand_ins = STAND_INS | {name: _FOR_OLD_FLAX[name] for name in self._facts.old_helpers}
        for node, name, _ in file.names.references(stand_ins):
            stand_in, own_call = stand_ins[name], file.tree.call_of(node)
            if isinstance(node, ast.alias):
                alias = node.asname or node.name
                if any(tidy.imports_from(other, file.stem, alias) for other in others):
                    if self._target == JIT:
                        raise SourceError(f"other files import {alias} from {file.name}")
                    editor.export(stand_in, alias)
            elif node in self._done:
                continue
            elif self._target == JIT:
                raise SourceError(f"{self._project.place(node)} needs rows")
            elif stand_in == "copy_rows" and own_call:
                editor.replace(node, editor.helpers("replicate"))
                editor.set_keywords(own_call, {"axes": editor.helpers(ROWS)})
            else:
                editor.replace(node, editor.helpers(stand_in))
                user = file.tree.parents[node]  # its call, or a `partial` of it
                for keyword in getattr(user, "keywords", ()):
                    if keyword.arg in _IDLE_KEYWORDS:
                        editor.drop_keyword(user, keyword)  # type: ignore[arg-type]

    def _set_defaults(self, options: list[str]) -> None:
        """They go into the script, and into any module that draws numbers as it is imported."""
        for number, name in enumerate(self._loaded):
            editor = self._editors[name]
            names, scopes = editor.file.names, editor.file.scopes
            calls = (x for x in editor.file.tree.all(ast.Call) if scopes.function_of(x) is None)
            if number == 0 or any((names.callee(x) or "").startswith("jax.random.") for x in calls):
                for option in options:
                    update = editor.imported("jax.config.update")
                    editor.settings.append(f'{update}("{option}", False)')


def _site_roles(solution: Solution, facts: Facts, site: ast.AST | None) -> list[dict[Any, str]]:
    """The roles of a map's positional arguments, and of its result, by path."""
    signatures = [s for mapped in facts.maps if mapped.site is site for s, _ in mapped.traces]
    found = []
    for side, ports in enumerate((solution.classes.inputs[site], solution.classes.outputs[site])):
        leaves = [leaf for s in signatures for leaf in (s.inputs, s.outputs)[side]]
        own = {leaf.path: axes.of_axis(leaf.axis) for leaf in leaves if leaf.axis != 0}
        found.append({path: own.get(path, role) for path, role in solution.roles(ports).items()})
    return [{path[1:]: role for path, role in found[0].items() if path[0] == 0}, found[1]]


def _is_last_use(file: File, operand: Any) -> bool:
    """Whether it is a variable of this function that no code reads afterwards."""
    while isinstance(operand, (ast.Attribute, ast.Subscript)):
        operand = operand.value
    if not isinstance(operand, ast.Name):
        return False
    scopes, scope = file.scopes, file.scopes.scope_of(operand)
    is_repeated = any(isinstance(x, (ast.For, ast.While)) for _, x in file.tree.ancestry(operand))
    is_own = all(isinstance(x, ast.Name) for x in scopes.reaching(operand))
    uses = [x for x in scopes.loads[operand.id] if scopes.owner(x.id, x) is scope]
    is_last = all(scopes.scope_of(x) is scope and start(x) <= start(operand) for x in uses)
    return is_own and is_last and operand in uses and not is_repeated


def _refuse_leftovers(name: str, data: bytes) -> None:
    module = analyse(data)
    for alias in module.tree.all(ast.alias):
        if (dotted := module.names.imported(alias)).partition(".")[0] == "pmap_compat":
            uses = module.scopes.loads.get(alias.asname or alias.name.partition(".")[0], [alias])
            used = module.names.dotted(module.tree.parents[uses[0]]) or dotted
            raise SourceError(
                f"{name} uses {used}, which has no counterpart in plain JAX. Remove that use, and "
                "run the command again"
            )
