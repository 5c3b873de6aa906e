"""`--from-report`: the row reads that a run saw, found again in the source."""

from __future__ import annotations

import ast
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.project import UsageError
from pmap_compat._tools.source.document import read_source
from pmap_compat._tools.source.syntax import literal
from pmap_compat._tools.source.text import LINE_END, SourceError
from pmap_compat._tools.trace.reliance import Read

# A row that one of these reads looks the same in a report without columns as one that `[0]` reads.
_LOOPS = (ast.For, ast.comprehension, ast.Starred, ast.YieldFrom)
_CALLS_THAT_DO_NOT_LOOP = frozenset({"float", "int", "print", "round", "item", "append", "format"})


class Sighting(NamedTuple):
    line: int
    read: Read | None  # None for a loop over the rows, and in a report that has no columns
    has_columns: bool


class Observed(NamedTuple):
    by_file: dict[str, list[Sighting]]  # by real path
    notes: list[str]  # what the report holds that cannot be used


def load(report: Path) -> Observed:
    try:
        document = json.loads(read_source(report))
        if int(document["version"]) > 1:
            raise UsageError(f"{report} was written by a newer pmap_compat; upgrade this one")
        observed = Observed(defaultdict(list), [f"{report}: {w}" for w in document["warnings"]])
        for event in document["events"]:
            if event["kind"] == "row-read":
                _add(observed, event, report.parent)
    except SourceError as error:
        raise UsageError(f"{report}: {error}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UsageError(
            f"{report} is not a JSON report. Make one with `pmap-compat run --report report.json`."
        ) from None
    return observed


def _add(observed: Observed, event: dict[str, Any], beside: Path) -> None:
    file, line = event["file"], int(event["line"])
    path = next(filter(os.path.isfile, [Path(file), beside / file]), None)
    if package := event.get("package"):
        observed.notes.append(f"{file}:{line}: this read is in a dependency; upgrade {package}")
    elif path is None:
        observed.notes.append(
            f"{file}:{line}: the report names this file, but it is not here; check from the "
            "folder in which the program ran"
        )
    else:
        reads: list[Read | None] = [_read(fields) for fields in event.get("reads", ())]
        sightings = [Sighting(line, read, "reads" in event) for read in reads or [None]]
        observed.by_file[os.path.realpath(path)] += sightings


def _read(fields: dict[str, Any]) -> Read:
    read = Read(str(fields["source"]), *(int(fields[name]) for name in Read._fields[1:]))
    if not 0 < read.occurrence <= read.occurrences:
        raise ValueError(read)
    return read


def locate(module: Module, sightings: list[Sighting]) -> Iterator[tuple[int, int | str]]:
    """The line of each sighting, with the offset past its expression or why there is none."""
    lines = LINE_END.split(module.text.code)
    for line, read, has_columns in sightings:
        if read and (today := read.line_in(lines)):
            yield line, module.text.offset(today, read.end_column)
        elif read:
            yield line, "this line has changed since the report; make the report again"
        elif has_columns:
            yield line, "a loop or an unpacking reads the rows here; give it jax.device_get(x)"
        elif node := _only_index(module, line):
            yield line, module.text.end(node)
        else:
            yield line, "the report does not say which expression this is; make it again"


def _only_index(module: Module, line: int) -> ast.Subscript | None:
    """The one expression on a line that can have read a row, if there is just one."""
    indices = [
        node
        for node in module.tree.all(ast.Subscript)
        if node.lineno == line
        and isinstance(node.ctx, ast.Load)
        and literal(node.slice, str) is None
        and getattr(node.value, "attr", None) != "shape"
    ]
    if len(indices) != 1:
        return None
    (index,) = indices
    parent = module.tree.parents[index]
    if isinstance(parent, ast.Call):
        called = getattr(parent.func, "id", None) or getattr(parent.func, "attr", None)
        may_loop = called not in _CALLS_THAT_DO_NOT_LOOP
    elif isinstance(parent, ast.Assign):
        may_loop = any(isinstance(target, (ast.Tuple, ast.List)) for target in parent.targets)
    else:
        may_loop = isinstance(parent, _LOOPS)
    return None if may_loop else index
