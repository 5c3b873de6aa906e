"""A run of `check` over many files."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pmap_compat._tools.check import checker, observed
from pmap_compat._tools.check.analysis.module import Context
from pmap_compat._tools.check.findings import Finding
from pmap_compat._tools.check.patchers import Patchers
from pmap_compat._tools.check.rule_choice import RuleChoices
from pmap_compat._tools.source.changes import Change, save_all, unified
from pmap_compat._tools.source.discovery import source_files
from pmap_compat._tools.source.document import is_notebook, read_source
from pmap_compat._tools.source.reexports import Reexports
from pmap_compat._tools.source.text import SourceError
from pmap_compat._tools.terminal import with_progress

Action = Literal["check", "fix", "diff"]


@dataclass
class CheckResult:
    files: int = 0
    fixed: int = 0  # or would be, for a diff
    findings: list[tuple[Path, Finding]] = field(default_factory=list)
    errors: list[tuple[Path, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on reads of a run that could not be used
    diff: list[bytes] = field(default_factory=list)


def scan(
    roots: Sequence[Path],
    settings: RuleChoices,
    action: Action,
    unsafe: bool,
    run: observed.Observed | None = None,
) -> CheckResult:
    report = CheckResult(notes=list(run.notes) if run else [])
    patchers, reexports = Patchers(), Reexports()

    def unreadable(error: OSError) -> None:
        report.errors.append((Path(error.filename), f"cannot be read: {error.strerror}"))

    # Listed first, so that faulty settings stop the run before any file is rewritten.
    files: dict[str, tuple[Path, Path, frozenset[str]]] = {}
    for root in roots:
        for path in source_files(root, settings.excludes, unreadable):
            files.setdefault(os.path.realpath(path), (path, root, settings.codes_for(path)))
    # pre-commit names each file that changed, so it is no fault if the settings exclude them all.
    if not files and not report.errors:
        reason = "nothing was checked: it has no module or notebook, or all are excluded or ignored"
        report.errors += [(root, reason) for root in roots if not os.path.isfile(root)]
    for real, (path, root, codes) in with_progress(list(files.items()), "file"):
        try:
            data = read_source(path)
            context = Context(
                patched=functools.cache(functools.partial(patchers.of, path, root)),
                in_jax=functools.cache(functools.partial(reexports.in_jax, Path(real).parent)),
            )
            if run and real in run.by_file and not is_notebook(path):
                context = context._replace(reads=_reads(report, path, data, run.by_file[real]))
            if action == "check":
                findings = checker.check(path, data, codes, context)
            else:
                findings = _fix(report, path, data, codes, context, action, unsafe)
        except SourceError as error:
            report.errors.append((path, str(error)))
        except MemoryError:
            report.errors.append((path, "there is not enough memory to check it"))
        else:
            report.files += 1
            report.findings += [(path, finding) for finding in findings]
    return report


def _reads(
    report: CheckResult, path: Path, data: bytes, sightings: list[observed.Sighting]
) -> frozenset[int]:
    places = list(observed.locate(checker.analyse(data), sightings))
    report.notes += [f"{path}:{line}: {why}" for line, why in places if isinstance(why, str)]
    return frozenset(end for _, end in places if isinstance(end, int))


def _fix(
    report: CheckResult,
    path: Path,
    data: bytes,
    codes: frozenset[str],
    context: Context,
    action: Action,
    unsafe: bool,
) -> list[Finding]:
    try:
        result, fixed, left = checker.fix(path, data, codes, context, unsafe=unsafe)
        if result != data and action == "fix":
            if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
                raise SourceError("not fixed: the file is read-only")
            save_all([Change(path, data, result)])
    except SourceError as error:
        findings = checker.check(path, data, codes, context)  # raises too if the file is at fault
        report.errors.append((path, str(error)))
        return findings
    if result != data and action == "diff":
        report.diff += unified(Change(path, data, result))
    report.fixed += fixed
    return left
