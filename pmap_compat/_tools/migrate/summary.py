"""What `migrate --write` did, in Markdown, for the description of a pull request."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

from pmap_compat._errors import count
from pmap_compat._tools.migrate.axes import BATCH, REPLICATED, ROWS
from pmap_compat._tools.migrate.classes import Reason, is_own_site
from pmap_compat._tools.migrate.facts import Mapped
from pmap_compat._tools.migrate.helper import JIT
from pmap_compat._tools.migrate.migration import Migration
from pmap_compat._tools.migrate.rewrite import Rewrite
from pmap_compat._tools.migrate.solution import Solution
from pmap_compat._tools.source.changes import unified
from pmap_compat._tools.terminal import printable
from pmap_compat._tools.trace.flow import Token

WHY_JIT = "its body provably gives the same results on the whole batch"
_MOST_LISTED = 8
Name = tuple[str, ...]  # of a leaf, such as ("state", ".params")
_Label = TypeVar("_Label")


def summary(migration: Migration, rewrite: Rewrite) -> str:
    sections = {
        "Functions": _functions(migration, rewrite),
        "Values that keep their leading axis": _kept(migration, rewrite.solution),
        "Left alone": _left_alone(migration),
        "Lines that never ran": _never_ran(migration),
        "Proof": _proof(migration),
        "Files": _files(migration, rewrite),
    }
    parts = ["## Move from `jax.pmap` to plain JAX"]
    for heading, items in sections.items():
        if lines := [f"- {printable(item)}" for item in dict.fromkeys(items)]:
            parts.append("\n".join([f"### {heading}", "", *lines]))
    return "\n\n".join(parts)


def is_in_library(migration: Migration, mapped: Mapped) -> bool:
    is_own = is_own_site(migration.project, migration.facts, mapped.site)
    return not is_own and mapped.mapped_at[0] not in migration.project.files


def ports(migration: Migration, mapped: Mapped) -> dict[Name, Token]:
    """Each leaf's class, by the parts of its name. A leaf that has no axis anyway is left out."""
    found: dict[Name, Token] = {}
    for signature, _ in mapped.traces:
        for kind, leaves in (("input", signature.inputs), ("result", signature.outputs)):
            for leaf in (leaf for leaf in leaves if leaf.axis is not None):
                found[leaf.name(mapped.parameters, kind == "input")] = kind, mapped.site, leaf.path
    return found


def _functions(migration: Migration, rewrite: Rewrite) -> Iterator[str]:
    for i, mapped in enumerate(migration.facts.maps):
        if is_in_library(migration, mapped):
            continue
        why = WHY_JIT if rewrite.target == JIT else migration.against_jit[i]
        line = "`{}` ({}:{}): `{}`, because {}.".format(
            mapped.name, *mapped.mapped_at, rewrite.target, why
        )
        if solution := rewrite.solution:
            roles = grouped(
                {name: solution.role(t) for name, t in ports(migration, mapped).items()}
            )
            for role, words in ((REPLICATED, "Replicated"), (BATCH, "Split as a batch")):
                if names := [name for name, own in roles.items() if own == role]:
                    line += f" {words}: {_listed(names)}."
        if any(signature.has_inner_maps for signature, _ in mapped.traces):
            line += (
                " The maps inside it now run under `jax.vmap`, on the device of their outer row."
            )
        yield line


def _kept(migration: Migration, solution: Solution | None) -> Iterator[str]:
    if solution is None:
        yield "All of them, since no rewrite that drops an axis was proven."
        return
    for mapped in migration.facts.maps:
        labels: dict[Name, Reason | None] = {}
        first: dict[Name, Reason] = {}  # One reason will do for all the leaves of a field.
        for name, token in ports(migration, mapped).items():
            own = solution.reason(token) or Reason("it is made as rows")
            labels[name] = first.setdefault(name[:2], own) if solution.role(token) == ROWS else None
        by_reason = defaultdict(list)
        for label, reason in grouped(labels).items():
            by_reason[reason].append(label)
        for reason, names in by_reason.items():
            if reason and not is_in_library(migration, mapped):
                line = f" (`{migration.project.quote(reason.node)}`)" if reason.node else ""
                yield f"{_listed(names)} of `{mapped.name}`: {reason.text}{line}."


def _left_alone(migration: Migration) -> Iterator[str]:
    for mapped in migration.facts.maps:
        if is_in_library(migration, mapped):
            yield "`{}` is mapped by a library ({}:{}), which still calls `jax.pmap`.".format(
                mapped.name, *mapped.mapped_at
            )
    project = migration.project
    others = [
        name
        for name, data in project.sources.items()
        if name not in project.files and b"pmap" in data
    ]
    if others:
        yield f"These files mention pmap, but this program does not import them: {_listed(others)}."


def _never_ran(migration: Migration) -> Iterator[str]:
    for name, gaps in migration.classes.unseen.lines().items():
        yield f"{name}: {', '.join(str(a) if a == b else f'{a}-{b}' for a, b in gaps)}"


def _proof(migration: Migration) -> Iterator[str]:
    proof, devices = migration.proof, count(migration.facts.devices, "device")
    yield (
        f"The edited program ran on stock JAX, on {devices}, and agreed with the original in "
        f"{count(proof.calls, 'call')}, {count(proof.lines, 'printed line')} and "
        f"{count(proof.files, 'saved file')}."
    )
    if proof.noisy_calls:
        yield (
            f"In {count(proof.noisy_calls, 'call')}, a result agreed only as far as it moves when "
            "the inputs move by one unit in the last place. Such rounding adds up over a long run."
        )
    if migration.first.was_stopped:
        yield "Both runs were ended by `--stop-after`."
    if proof.unread_files:
        yield f"Not compared, or only by size: {_listed(proof.unread_files)}."
    if lines := [where for where in proof.unsteady if isinstance(where, int)]:
        yield f"Not compared: {count(len(lines), 'line')} that the original prints anew each time."
    if files := [where for where in proof.unsteady if isinstance(where, str)]:
        yield f"Not compared, since two runs of the original differ in them: {_listed(files)}."
    for setback in migration.setbacks:
        first, *rest = setback.splitlines()
        yield f"Tried first, and given up: {first} {rest[-1] if rest else ''}".rstrip()


def _files(migration: Migration, rewrite: Rewrite) -> Iterator[str]:
    for change in rewrite.changes:
        marks = [line[:1] for line in list(unified(change))[2:]]
        size = f"+{marks.count(b'+')} " + (
            "(new)" if change.before is None else f"-{marks.count(b'-')}"
        )
        yield f"{os.path.relpath(change.path, migration.project.root)}: {size}"


def grouped(labels: Mapping[Name, _Label], depth: int = 1) -> dict[str, _Label]:
    """The largest parts of the values whose leaves all have one label, each with it."""
    parts: dict[Name, dict[Name, _Label]] = defaultdict(dict)
    for name, label in labels.items():
        parts[name[:depth]][name] = label
    found: dict[str, _Label] = {}
    for name, own in parts.items():
        if len(set(own.values())) == 1 or len(name) < depth:
            found["".join(name)] = next(iter(own.values()))
        else:
            found |= grouped(own, depth + 1)
    return found


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f"`{name}`" for name in names[:_MOST_LISTED]) + more
