"""What a watched run hands to its launcher, and the form in which the launcher reads it."""

from __future__ import annotations

import ast
import dataclasses
import os
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from pmap_compat._tools.files import short_path
from pmap_compat._tools.trace.flow import OTHER, PMAP, Path, Token

if TYPE_CHECKING:  # The program's processes need none of the code that reads source.
    from pmap_compat._tools.migrate.project_files import Project

TRACED = "it is called under jit, grad or another transformation, where it has no values"
INNER = "it runs inside another map"


class Leaf(NamedTuple):
    path: Path  # an input's begins with 0 for a positional argument, or 1 for a keyword
    axis: int | None  # as `in_axes` or `out_axes` gives it
    spelling: tuple[str, ...]  # of each key of the path, as JAX prints it

    @property
    def is_keyword(self) -> bool:
        return self.path[0] == 1

    def name(self, parameters: list[str], is_input: bool) -> tuple[str, ...]:
        """Such as ("state", ".params"), or ("result", "[0]")."""
        if not is_input:
            return "result", *self.spelling
        key = self.path[1]
        names: dict[object, str] = dict(enumerate(parameters))
        return str(key) if self.is_keyword else names.get(key, f"args[{key}]"), *self.spelling[2:]


class Signature(NamedTuple):
    """One trace of a map. Other shapes or static values give another."""

    rows: int
    inputs: list[Leaf]
    outputs: list[Leaf]
    # For each output, the inputs whose differences between rows reach it; -1 is the row's number.
    sources: list[list[int]]
    positional: int  # the number of such arguments
    static: list[int]
    donated: list[int]
    has_inner_maps: bool
    has_weak_reduction: bool


class WholeBatch(NamedTuple):
    """Whether the body gives the same on the whole batch, with its collectives taken out."""

    obstacle: str | None
    batch: list[int]  # the inputs that were taken for the batch
    collectives: list[tuple[str, int]]  # their files and lines


@dataclasses.dataclass
class Mapped:
    """All the maps that one place made for one function."""

    site: ast.AST | None  # the call or decorator; None if no code of the project made the map
    function: str
    file: str
    line: int
    mapped_at: tuple[str, int]
    parameters: list[str]
    is_plain: bool  # whether the function's name means the whole callable that was mapped
    levels: list[dict[str, str]]  # the options of each map of `pmap(pmap(f))`, as source
    spans_processes: bool
    traces: list[tuple[Signature, WholeBatch | None]] = dataclasses.field(default_factory=list)
    inputs: set[tuple[Path, Token]] = dataclasses.field(default_factory=set)
    limit: str | None = None  # why nothing more can be said of it
    calls: int = 0

    @property
    def name(self) -> str:
        return self.function.rpartition("<locals>.")[2]

    @classmethod
    def described(cls, site: ast.AST | None, fields: dict[str, Any], folder: str) -> Mapped:
        """With its files named from `folder`."""
        file, line = fields["mapped_at"]
        files: dict[str, Any] = {
            "file": short_path(fields["file"], folder),
            "mapped_at": (short_path(file, folder), line),
        }
        return cls(site, **fields | files)


class Seen(NamedTuple):
    path: Path
    token: Token
    shape: tuple[int, ...]


class Facts:
    """Nodes stand where the processes had their numbers. The processes' facts are merged."""

    def __init__(self, project: Project, reports: list[dict[str, Any]], copy: str) -> None:
        """`copy` is the folder in which the program ran."""
        self._copy = copy
        self.ran: set[ast.AST] = set()
        self.on_host: set[ast.AST] = set()
        self.seen: dict[ast.AST, set[Seen]] = defaultdict(set)
        self.filled: dict[ast.AST, set[Seen]] = defaultdict(set)  # put into its value afterwards
        self.links: set[tuple[Token | None, Token]] = set()
        # For each map's site, the functions that its trace ran and the outcomes of their branches.
        self.traced: dict[ast.AST | None, dict[ast.AST, set[bool | None]]] = defaultdict(dict)
        self.devices = max((report["devices"] for report in reports), default=0)
        self.old_defaults = sorted({x for report in reports for x in report["old_defaults"]})
        self.old_helpers = {name for report in reports for name in report["old_helpers"]}
        self._maps: dict[Any, Mapped] = {}
        for report in reports:
            self._add(report, project.numbered(report["files"]))
        self.maps = list(self._maps.values())

    def _add(self, report: dict[str, Any], nodes: dict[int | None, ast.AST]) -> None:
        def token(fields: Any) -> Token:
            kind, *rest = fields
            return (kind, nodes.get(rest[0]), *map(tuple, rest[1:])) if rest else (kind,)

        self.ran.update(nodes[number] for number in (*report["ran"], *report["plain"]))
        self.on_host.update(nodes[number] for number in report["on_host"])
        for number in report["plain"]:
            self.seen[nodes[number]].add(Seen((), OTHER, ()))
        for table, entries in ((self.seen, report["seen"]), (self.filled, report["filled"])):
            for number, path, fields, shape in entries:
                table[nodes[number]].add(Seen(tuple(path), token(fields), tuple(shape)))
        self.links.update((old and token(old), token(new)) for old, new in report["links"])
        for site, number, outcome in report["traced"]:
            self.traced[nodes.get(site)].setdefault(nodes[number], set()).add(outcome)
        for entry in report["maps"]:
            new = Mapped.described(nodes.get(entry["site"]), entry["description"], self._copy)
            key = new.site, new.function, new.file, new.line, new.mapped_at
            mapped = self._maps.setdefault(key, new)
            mapped.inputs.update((tuple(path), token(fields)) for path, fields in entry["inputs"])
            mapped.limit = mapped.limit or entry["limit"] or report["failure"]
            mapped.calls = max(mapped.calls, entry["calls"])
            for fields, whole in entry["traces"]:
                mapped.traces.append((_signature(fields), whole and self._whole_batch(*whole)))

    def _whole_batch(self, obstacle: str | None, batch: list[int], places: Any) -> WholeBatch:
        obstacle = obstacle and obstacle.replace(self._copy + os.sep, "")
        return WholeBatch(obstacle, batch, [(short_path(x, self._copy), n) for x, n in places])

    def forget_arrays(self, why: str) -> None:
        """Leave only what is needed to keep every value as rows."""
        self.links, self.filled = set(), {}
        for entries in self.seen.values():
            entries -= {seen for seen in entries if seen.token != PMAP}
        for mapped in self.maps:
            mapped.limit, mapped.inputs = why, set()

    def tokens(self, node: ast.AST | None) -> set[Token]:
        return {seen.token for seen in self.seen.get(node, ())}  # type: ignore[arg-type]

    def shapes(self, node: ast.AST) -> set[tuple[Path, tuple[int, ...]]]:
        return {(seen.path, seen.shape) for seen in self.seen.get(node, ())}

    def is_bare(self, node: ast.AST) -> bool:
        """Whether it was ever an array itself, and not a container of them."""
        return any(not s.path and is_array(s.token) for s in self.seen.get(node, ()))

    def functions(self, node: ast.AST) -> set[Token]:
        """What the callable at `node` was; for an object, without what it holds."""
        return {seen.token for seen in self.seen.get(node, ()) if not seen.path}


def is_array(token: Token) -> bool:
    return token[0] in ("at", "result")


def _signature(fields: list[Any]) -> Signature:
    rows, inputs, outputs, *rest = fields
    inputs, outputs = (
        [Leaf(tuple(path), axis, tuple(words)) for path, axis, words in leaves]
        for leaves in (inputs, outputs)
    )
    return Signature(rows, inputs, outputs, *rest)
