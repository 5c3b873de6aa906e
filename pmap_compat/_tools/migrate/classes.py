"""The classes of a run's values, and what stands against each losing its leading axis.

Values that flow into each other form a class, and a class has one role. It can lose its axis only
if every place that makes or reads it is known, and has an edit.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from pmap_compat._tools.migrate.facts import Facts, Mapped, is_array
from pmap_compat._tools.migrate.idioms import COPIES, FIRST, SAME, SPLIT, TREE_MAPS, Idiom, Idioms
from pmap_compat._tools.migrate.project_files import Project
from pmap_compat._tools.migrate.unseen import Unseen
from pmap_compat._tools.migrate.value_uses import Use, Uses
from pmap_compat._tools.trace import probes
from pmap_compat._tools.trace.flow import ANY_PART, OTHER, PADDING_WRAPPER, PMAP, Path, Token

Leaves = dict[Path, Token]

MADE_AS_ROWS = "it is made as rows"
_LOOKING_INTO = ast.Subscript, ast.For, ast.comprehension, ast.Starred


class Reason(NamedTuple):
    text: str
    node: ast.AST | None = None
    is_drift: bool = False  # a map makes its rows differ


class Reader(NamedTuple):
    use: Use
    operand: ast.AST
    node: ast.AST  # the expression that reads it
    leaves: Leaves
    rows: tuple[ast.AST, ...] = ()  # for a `tree.map` whose lambda takes rows, those subscripts


class Classes:
    def __init__(self, project: Project, facts: Facts) -> None:
        self.project, self.facts = project, facts
        self.idioms = Idioms(project, facts)
        self.unseen = Unseen(project, facts, self.idioms)
        self._uses = Uses(project, facts, self.idioms)
        self._leaders: dict[Token, Token] = {}
        self.objections: list[tuple[Token, Reason]] = []
        self.makers: dict[ast.AST, tuple[Idiom, Leaves]] = {}
        self.readers: list[Reader] = []
        self.inputs: dict[Any, Leaves] = defaultdict(dict)  # by the site of the map
        self.outputs: dict[Any, Leaves] = defaultdict(dict)
        self.doubts = [(mapped, self.unseen.doubt(mapped)) for mapped in facts.maps]
        self._strangers: set[Token] = set()  # of unknown origin, and given to no map
        unknown = self._follow_links()
        self._find_ports()
        self._object_to(unknown)
        self._find_makers()
        self._find_readers()
        self._object_to_unseen()

    def _object_to_unseen(self) -> None:
        project, facts = self.project, self.facts
        for node, tokens in self.unseen.possible():
            met = {self.leader(token) for token in facts.tokens(node)}
            if node not in facts.filled or not self._only_hands_on(node):
                unmet = [token for token in tokens if self.leader(token) not in met]
                self._object(unmet, Reason("a line can reach it, but ran only without it", node))
        for node, tokens in self.unseen.reached():
            is_other = project.home(node).name in project.importers
            text = "another file uses it" if is_other else "a line that never ran can reach it"
            if node in facts.ran:
                text = "a line can reach every variable"
            self._object(tokens, Reason(text, node))

    def _only_hands_on(self, node: ast.AST) -> bool:
        """For a container that was still empty, as in `history.append(loss)`."""
        parent = self.project.parent(node)
        is_looked_into = isinstance(parent, _LOOKING_INTO)
        is_read = is_looked_into and isinstance(getattr(parent, "ctx", ast.Load()), ast.Load)
        return not is_read and self._uses.of(node)[0] is Use.PASSES

    def leader(self, token: Token) -> Token:
        path = []
        while (parent := self._leaders.get(token, token)) != token:
            path.append(token)
            token = parent
        self._leaders.update(dict.fromkeys(path, token))
        return token

    def _join(self, tokens: Iterable[Token], node: ast.AST | None) -> Token:
        """Make one class of them. What is not a followed array would keep its shape."""
        tokens = set(tokens)
        arrays = [token for token in tokens if token[0] in ("at", "result", "input")]
        if len(arrays) < len(tokens) or not self._strangers.isdisjoint(arrays):
            self._object(arrays, Reason("it shares a line with values of unknown origin", node))
        for token in arrays[1:]:
            self._leaders[self.leader(token)] = self.leader(arrays[0])
        return arrays[0] if arrays else OTHER

    def _by_path(self, entries: Iterable[tuple[Path, Token]], node: ast.AST | None) -> Leaves:
        """One class for each part of a value that source can name."""
        cut = [(p[: p.index(ANY_PART)] if ANY_PART in p else p, token) for p, token in entries]
        paths, groups = {path for path, _ in cut}, defaultdict(list)
        for path, token in cut:
            groups[next(path[:i] for i in range(len(path) + 1) if path[:i] in paths)].append(token)
        ordered = sorted(groups.items(), key=lambda item: [(str(type(k)), k) for k in item[0]])
        return {path: self._join(tokens, node) for path, tokens in ordered}

    def _entries(self, node: ast.AST) -> list[tuple[Path, Token]]:
        return [(seen.path, seen.token) for seen in self.facts.seen[node]]

    def _object(self, tokens: Iterable[Token], reason: Reason) -> None:
        for token in tokens:
            if token[0] == "map":
                ports = [*self.inputs[token[1]].values(), *self.outputs[token[1]].values()]
                self._object(ports, reason)
            else:
                self.objections.append((token, reason))

    def _follow_links(self) -> list[Token]:
        """Returns the tokens of the arrays that no idiom made."""
        unknown = []
        for old, new in self.facts.links:
            idiom = self.idioms.at(new[1])
            if idiom and idiom.kind != FIRST:
                continue
            if old is None or idiom:
                unknown.append(new)
            else:
                self._join([old, new], None)
        return unknown

    def _object_to(self, unknown: list[Token]) -> None:
        mapped = self.mapped()
        for token in unknown:
            if self.leader(token) in mapped:
                self._object([token], Reason(MADE_AS_ROWS, token[1]))
        leaders = set(map(self.leader, unknown)) - mapped
        self._strangers = {new for _, new in self.facts.links if self.leader(new) in leaders}

    def mapped(self) -> set[Token]:
        """The classes that a map takes or gives."""
        ports = [*self.inputs.values(), *self.outputs.values()]
        return {self.leader(token) for leaves in ports for token in leaves.values()}

    def _find_makers(self) -> None:
        for node in list(self.facts.seen):
            if (idiom := self.idioms.at(node)) and idiom.kind == SAME:
                self._by_path((e for x in (node, *idiom.operands) for e in self._entries(x)), node)
            elif idiom and idiom.kind in (COPIES, SPLIT):
                entries = [(() if idiom.kind == SPLIT else p, t) for p, t in self._entries(node)]
                self.makers[node] = idiom, self._by_path(entries, node)

    def _find_ports(self) -> None:
        for site in dict.fromkeys(mapped.site for mapped in self.facts.maps):
            maps = [mapped for mapped in self.facts.maps if mapped.site is site]
            signatures = [signature for mapped in maps for signature, _ in mapped.traces]
            inputs = {leaf for signature in signatures for leaf in signature.inputs}
            outputs = {leaf for signature in signatures for leaf in signature.outputs}
            given = [entry for mapped in maps for entry in mapped.inputs]
            ports = [(leaf.path, ("input", site, leaf.path)) for leaf in inputs]
            results = [(leaf.path, ("result", site, leaf.path)) for leaf in outputs]
            self.inputs[site] = self._by_path([*ports, *given], site)
            self.outputs[site] = self._by_path(results, site)
            fixed = [("input", site, x.path) for x in inputs if x.axis != 0]
            fixed += [("result", site, x.path) for x in outputs if x.axis != 0]
            self._object(fixed, Reason("its map gives it an axis of its own choice", site))
            keywords = [token for path, token in ports if path[0]]
            self._object(keywords, Reason("it is passed by keyword", site))
            if text := next(filter(None, map(self._limit, maps)), None):
                self._object([("map", site)], Reason(text, site))

    def _limit(self, mapped: Mapped) -> str | None:
        """Why the map can take and give only rows."""
        if mapped.limit:
            return f"its map keeps its rows, since {mapped.limit}"
        if not is_own_site(self.project, self.facts, mapped.site):
            return "a library makes its map"
        if any(s.rows != self.facts.devices or s.rows == 1 for s, _ in mapped.traces):
            return "its map does not have one row for each of several devices"
        maker = pmap_at(self.project, mapped.site)
        options = {key for seen in self.facts.seen[maker] for key in seen.path}
        keywords = getattr(mapped.site, "keywords", [])
        chosen = [k.value for k in keywords if k.arg in ("in_axes", "out_axes", None)]
        is_hidden = options & {"in_axes", "out_axes"} and not chosen
        if is_hidden or any(isinstance(x, ast.Name) for value in chosen for x in ast.walk(value)):
            return "the options of its map are not written out"
        return None

    def _find_readers(self) -> None:
        row_lambdas = self._row_lambdas()
        taken = {row.value for _, rows in row_lambdas.values() for row in rows}
        for node, entries in list(self.facts.seen.items()):
            arrays = {seen.token for seen in entries if is_array(seen.token)}
            maps = {seen.token for seen in entries if seen.token[0] == "map"}
            if isinstance(node, ast.AugAssign):
                self._object(arrays, Reason("it is changed in place", node))
            if not probes.is_probed(node) or node in taken or not (arrays or maps):
                continue
            if node in self.idioms.inside:
                if isinstance(node, ast.Name) and not self._is_local(node):
                    self._object(arrays | maps, Reason("a helper reads it", node))
                continue
            if maps and not self._uses.keeps_a_map_in_sight(node):
                self._lend(maps, node)
            if node in row_lambdas:
                call, rows = row_lambdas[node]
                leaves = self._by_path(self._entries(node), call)
                self.readers.append(Reader(Use.ROW, node, call, leaves, rows))
            elif arrays:
                self._read(node, arrays)

    def _is_local(self, name: ast.Name) -> bool:
        owner = self.project.home(name).scopes.owner(name.id, name)
        return owner in self.idioms.helpers or owner in self.idioms.inside

    def _lend(self, maps: set[Token], node: ast.AST) -> None:
        """A library gets these maps."""
        parent = self.project.parent(node)
        if PADDING_WRAPPER in self.facts.functions(parent):  # It reads only the results.
            maps = {token for _, site in maps for token in self.outputs[site].values()}
        self._object(maps, Reason("a library is given its map", node))

    def _read(self, node: Any, arrays: set[Token]) -> None:
        use, reader = self._uses.of(node)
        if use is Use.ROW:
            leaves = self._by_path(self._entries(node), reader)
            self.readers.append(Reader(use, node, reader, leaves))
        elif use is not Use.PASSES:
            # The copy is made on the devices, so it must come before any move to the host.
            while node in self.facts.on_host and use is Use.READS:
                idiom = self.idioms.at(node)
                if not (idiom and idiom.kind == SAME and len(idiom.operands) == 1):
                    use = Use.NEEDS_IT
                else:
                    (node,) = idiom.operands
            if use is Use.NEEDS_IT or (use is Use.READS and OTHER in self.facts.tokens(node)):
                self._object(arrays, Reason("a line reads its rows", reader))
            else:
                leaves = {(): self._join(self.facts.tokens(node), reader)}
                self.readers.append(Reader(use, node, reader, leaves))

    def _row_lambdas(self) -> dict[ast.AST, tuple[ast.AST, tuple[Any, ...]]]:
        """As in `tree.map(lambda x: float(x[0]), tree)`: by tree, the call and the subscripts."""
        found: dict[ast.AST, tuple[ast.AST, tuple[Any, ...]]] = {}
        for call in (node for node in self.facts.ran if isinstance(node, ast.Call)):
            is_map = self.project.dotted(call.func) in TREE_MAPS
            if not is_map or len(call.args) != 2 or call in self.idioms.inside:
                continue
            each, tree = call.args
            if isinstance(each, ast.Lambda) and len(each.args.args) == 1:
                name = each.args.args[0].arg
                reads = [x for x in ast.walk(each.body) if getattr(x, "id", None) == name]
                rows = tuple(map(self.project.parent, reads))
                if rows and all(map(self._is_plain_row, rows)):
                    found[tree] = call, rows
        return found

    def _is_plain_row(self, node: ast.AST | None) -> bool:
        if not isinstance(node, ast.Subscript) or isinstance(node.slice, ast.Tuple):
            return False
        return (idiom := self.idioms.at(node)) is not None and idiom.kind == FIRST


def is_own_site(project: Project, facts: Facts, site: Any) -> bool:
    return site is not None and facts.functions(pmap_at(project, site)) == {PMAP}


def is_decorator(project: Project, site: ast.AST) -> bool:
    return site in getattr(project.parent(site), "decorator_list", ())


def pmap_at(project: Project, site: Any) -> Any:
    """The expression that was `pmap`, or a `partial` of it, if the project made the map itself."""
    return site if is_decorator(project, site) else getattr(site, "func", site)
