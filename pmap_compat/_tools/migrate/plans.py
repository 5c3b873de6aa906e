"""The plan for each pmapped function, as data and as text, from the solution for its program."""

from __future__ import annotations

import ast
import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

from pmap_compat._errors import count
from pmap_compat._tools.migrate import axes, definition
from pmap_compat._tools.migrate.axes import ROWS
from pmap_compat._tools.migrate.facts import Mapped, Signature
from pmap_compat._tools.migrate.helper import JIT
from pmap_compat._tools.migrate.idioms import COPIES
from pmap_compat._tools.migrate.migration import Migration
from pmap_compat._tools.migrate.rewrite import Rewrite
from pmap_compat._tools.migrate.solution import Solution
from pmap_compat._tools.migrate.summary import WHY_JIT, grouped, is_in_library, ports
from pmap_compat._tools.source.text import Edit, Text, apply_edits
from pmap_compat._tools.terminal import printable

_EFFECTS = {
    "replicated": "the same on every device; it loses the leading axis",
    "batch": "split over the devices; the leading axis merges with the next",
    "rows": "one value for each device; it keeps the leading axis",
    "static": "a constant, as before",
}
_WIDTH = 100
MISSING_PMEAN = (
    "{} goes in replicated and comes out differing between devices. That is often a missing pmean. "
    "If it is meant, as for batch statistics, it is right to keep it as rows."
)
WEAK_SUM = "it sums a Python number over the devices, whose type stock JAX 0.12 leaves weak."
Roles = list[str]  # one for each input, and then for each output


@dataclasses.dataclass(frozen=True)
class MigrationPlan:
    """How one pmapped function moves to plain JAX. `str` gives it as `pmap-compat migrate` does.

    Attributes:
      function: The qualified name of the mapped function.
      file: The file that defines it.
      line: The line of the definition.
      mapped_at: The `file:line` of the `pmap(...)`.
      target: "jit" or "shard_map"; None if no plan could be made.
      reasons: Why it is that target.
      roles: The role of each argument and result, by the largest subtrees that have one role.
      collectives: For "jit", the `file:line: code` of each collective that is to go.
      source: The new code, in plain JAX; empty if there is none.
      defines: The name of the function that `source` defines.
      adapter: An `as_pmap` call through which unchanged callers can use that function, or None.
      call_sites: The `file:line: code` of lines around the call that change, and their new text.
      warnings: What deserves a look before the move.
      verified: Whether the edited code ran and agreed: the whole program for the command,
        and `source` on the one call for `plan_migration`.
      calls: On how many calls that was tried.
      problem: If it is not verified, why.
    """

    function: str
    file: str
    line: int
    mapped_at: str
    target: str | None = None
    reasons: list[str] = dataclasses.field(default_factory=list)
    roles: dict[str, str] = dataclasses.field(default_factory=dict)
    collectives: list[str] = dataclasses.field(default_factory=list)
    source: str = ""
    defines: str | None = None
    adapter: str | None = None
    call_sites: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    verified: bool = False
    calls: int = 0
    problem: str | None = None

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield printable(f"{self.function} ({self.file}:{self.line}, mapped at {self.mapped_at})")
        if self.target:
            yield from _paragraph(f"Target: {self.target}, because {'; '.join(self.reasons)}.")
        if self.verified:
            yield f"  Verified: the edited code ran, and agreed on {count(self.calls, 'call')}."
        else:
            yield from _paragraph(f"NOT VERIFIED: {self.problem}")
        for warning in self.warnings:
            yield from _paragraph(f"Warning: {warning}")
        width = max(map(len, self.roles), default=0)
        roles = [
            f"{path:{width}}  {role:10}  {_EFFECTS[role]}" for path, role in self.roles.items()
        ]
        yield from _section("Roles:", roles)
        yield from _section("Collectives that go:", self.collectives)
        heading = "Source:" if self.verified else "A draft that FAILED verification:"
        yield from _section(heading, self.source.expandtabs().split("\n")[:-1])
        if self.verified:
            yield from _section("Until its callers move:", [self.adapter] if self.adapter else [])
            sites = (site.rpartition("  -> ") for site in self.call_sites)
            lines = [line for code, _, advice in sites for line in (code, f"    -> {advice}")]
            yield from _section("When its callers move:", lines)


def _paragraph(text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
        initial_indent="  ",
        subsequent_indent="    ",
    )


def _section(heading: str, lines: list[str]) -> Iterator[str]:
    if lines:
        yield from ("", f"  {heading}")
        yield from (f"    {printable(line)}".rstrip() for line in lines)


def plans_of(migration: Migration) -> list[MigrationPlan]:
    return [_plan(migration, number, mapped) for number, mapped in enumerate(migration.facts.maps)]


def _plan(migration: Migration, number: int, mapped: Mapped) -> MigrationPlan:
    rewrite, problem = migration.rewrite, migration.problem
    if is_in_library(migration, mapped):
        rewrite, problem = None, "a library makes this map, so it is left alone"
    if rewrite is None:
        return dataclasses.replace(empty_plan(mapped), problem=f"{problem}.")
    solution = rewrite.solution or Solution(migration.classes)
    signature, whole = mapped.traces[0] if mapped.traces else (None, None)
    roles = [
        solution.role((kind, mapped.site, leaf.path)) if leaf.axis == 0 else axes.of_axis(leaf.axis)
        for kind, leaves in (zip(("input", "result"), signature[1:3]) if signature else ())
        for leaf in leaves
    ]
    places = whole.collectives if whole and rewrite.target == JIT else []
    file, rewritten = migration.project.files.get(mapped.file), None
    if file and mapped.is_plain and {name for name, _ in places} == {file.name}:
        rewritten = definition.without_collectives(file, mapped.line, [line for _, line in places])
    lines = {name: file.text.code.split("\n") for name, file in migration.project.files.items()}
    return dataclasses.replace(
        drafted(mapped, signature, roles, rewrite.target, rewritten),
        reasons=[WHY_JIT if rewrite.target == JIT else migration.against_jit[number]],
        collectives=[f"{name}:{n}: {lines[name][n - 1].strip()}" for name, n in places],
        call_sites=list(dict.fromkeys(_call_sites(migration, rewrite, solution, mapped))),
        warnings=list(_warnings(migration, solution, mapped)),
        verified=problem is None,
        calls=mapped.calls,
        problem=problem and f"{problem}.",
    )


def empty_plan(mapped: Mapped) -> MigrationPlan:
    return MigrationPlan(
        mapped.function, mapped.file, mapped.line, "{}:{}".format(*mapped.mapped_at)
    )


def drafted(
    mapped: Mapped, signature: Signature | None, roles: Roles, target: str, rewritten: str | None
) -> MigrationPlan:
    """A plan with its roles, its source and its adapter."""
    inputs, outputs, static = (
        (signature.inputs, signature.outputs, signature.static) if signature else ([], [], [])
    )
    given, results = roles[: len(inputs)], roles[len(inputs) :]
    options, *inner = mapped.levels
    positional = {x.path[1:]: role for x, role in zip(inputs, given) if not x.is_keyword}
    for name, tree in (
        ("in_axes", positional),
        ("out_axes", {x.path: r for x, r in zip(outputs, results)}),
    ):
        if set(tree.values()) - {ROWS}:
            options = options | {name: axes.spelled(tree)}
    if target == JIT:
        new = definition.with_jit(mapped.function, mapped.is_plain, options, rewritten)
    else:
        new = definition.with_shard_map(mapped.function, mapped.is_plain, [options, *inner])
    named: list[Any] = [
        ((0, i), (dict(enumerate(mapped.parameters)).get(i, f"args[{i}]"),), "static")
        for i in static
    ]
    named += [(x.path[:2], x.name(mapped.parameters, True), role) for x, role in zip(inputs, given)]
    labels = {name: _word(role) for _, name, role in sorted(named, key=lambda x: x[0])}
    labels |= {leaf.name([], False): _word(role) for leaf, role in zip(outputs, results)}
    # `as_pmap` gives global arrays, where the helper for shard_map takes each process's part.
    has_adapter = signature and not inner and (target == JIT or not mapped.spans_processes)
    return dataclasses.replace(
        empty_plan(mapped),
        target=target,
        roles=grouped(labels),
        source=new.source,
        defines=new.name,
        adapter=_adapter(new.name, signature, roles) if signature and has_adapter else None,
    )


def _word(role: str) -> str:
    return role.lower() if role.isalpha() else "rows"


def _adapter(name: str, signature: Signature, roles: Roles) -> str | None:
    leaves = [*signature.inputs, *signature.outputs]
    if any(leaf.axis not in (0, None) for leaf in leaves):
        return None
    words = ["None" if x.axis is None else f'"{role.lower()}"' for x, role in zip(leaves, roles)]
    given = axes.parts({leaf.path: word for leaf, word in zip(signature.inputs, words)})
    positional = axes.parts(given[0])
    positional.update({i: {(): '"static"'} for i in signature.static})
    nothing: axes.Roles = {(): "None"}
    items = [axes.spelled(positional.get(i, nothing), True) for i in range(signature.positional)]
    results = dict(zip((leaf.path for leaf in signature.outputs), words[len(signature.inputs) :]))
    options = [f"in_roles=({', '.join(items)}{',' * (len(items) == 1)})"]
    options.append(f"out_roles={axes.spelled(results, True) if results else None}")
    if given[1]:
        options.append(f"keyword_roles={axes.spelled(given[1], True)}")
    return f"pmap_compat.as_pmap({name}, {', '.join(options)})"


def _call_sites(
    migration: Migration, rewrite: Rewrite, solution: Solution, mapped: Mapped
) -> Iterator[str]:
    project, leader = migration.project, solution.classes.leader
    own = set(map(leader, ports(migration, mapped).values()))
    nodes = [node for node, tokens in rewrite.edited.items() if own & set(map(leader, tokens))]
    for node in sorted(nodes, key=lambda x: (project.home(x).name, project.home(x).text.start(x))):
        file = project.home(node)
        new = _edited_lines(file.text, node, rewrite.edits[file.name])
        yield f"{project.quote(node)}  -> {new}"


def _edited_lines(text: Text, node: ast.AST, edits: list[Edit]) -> str:
    start, end = text.line_start(text.start(node)), text.line_end(text.end(node))[0]
    inside = [
        Edit(e.start - start, e.end - start, e.replacement) for e in edits if start <= e.start < end
    ]
    return " ".join(apply_edits(text.code[start:end], inside).split()) or "(the line goes)"


def _warnings(migration: Migration, solution: Solution, mapped: Mapped) -> Iterator[str]:
    classes = solution.classes
    makers = [leaves for idiom, leaves in classes.makers.values() if idiom.kind == COPIES]
    copied = {classes.leader(token) for leaves in makers for token in leaves.values()}
    labels = {
        name: classes.leader(token) in copied
        and bool((why := solution.reason(token)) and why.is_drift)
        for name, token in ports(migration, mapped).items()
        if token[0] == "input"
    }
    if names := [name for name, drifts in grouped(labels).items() if drifts]:
        yield MISSING_PMEAN.format(", ".join(names))
    if any(signature.has_weak_reduction for signature, _ in mapped.traces):
        yield WEAK_SUM
