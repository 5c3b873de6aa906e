"""The result of `check` as text, JSON, GitHub annotations or a diff."""

from __future__ import annotations

import json
import sys
from collections import Counter
from pathlib import Path

from pmap_compat._errors import count
from pmap_compat._tools.check.findings import Finding
from pmap_compat._tools.check.scan import CheckResult
from pmap_compat._tools.terminal import printable, write_error, write_line


def write_text(report: CheckResult) -> None:
    for path, finding in report.findings:
        line, column, cell = finding.location
        place = f"{path}:cell {cell}" if cell else f"{path}"
        fix = {"safe": " [--fix]", "unsafe": " [--unsafe-fixes]", None: ""}[finding.fix]
        write_line(f"{place}:{line}:{column}: {finding.rule.code} {_message(finding)}{fix}")
    _write_problems(report)
    write_line(_summary(report, "fixed"))


def write_json(report: CheckResult) -> None:
    findings = [
        {
            "file": str(path),
            "cell": finding.location.cell,
            "line": finding.location.line,
            "column": finding.location.column,
            "code": finding.rule.code,
            "name": finding.rule.name,
            "message": finding.changed,
            "advice": finding.advice,
            "fix": finding.fix,
        }
        for path, finding in report.findings
    ]
    totals = {"files": report.files, "fixed": report.fixed, "notes": report.notes}
    print(
        json.dumps({"findings": findings, "errors": json_errors(report.errors), **totals}, indent=2)
    )
    _write_problems(report)


def write_github(report: CheckResult) -> None:
    for path, finding in report.findings:
        line, column, cell = finding.location
        title, message = f"{finding.rule.code} {finding.rule.name}", _message(finding)
        if cell:  # GitHub would take the line for one of the JSON
            _annotate(f"cell {cell}, line {line}: {message}", file=path, title=title)
        else:
            _annotate(message, file=path, line=line, col=column, title=title)
    for path, reason in report.errors:
        _annotate(reason, file=path, title="pmap-compat")
    for note in report.notes:
        write_line(f"::notice::{_escaped(note, '')}")
    write_line(_summary(report, "fixed"))


def write_diff(report: CheckResult) -> None:
    if sys.stdout.isatty():
        for line in report.diff:
            write_line(line.decode(errors="replace").rstrip("\r\n").expandtabs())
    else:  # a patch must hold the file's own bytes
        sys.stdout.flush()
        sys.stdout.buffer.writelines(report.diff)
    _write_problems(report)
    write_line(_summary(report, "would be fixed"), sys.stderr)


def _write_problems(report: CheckResult) -> None:
    write_errors(report.errors)
    for note in report.notes:
        write_line(f"pmap-compat: note: {note}", sys.stderr)


def write_errors(errors: list[tuple[Path, str]]) -> None:
    sys.stdout.flush()
    for path, reason in errors:
        write_error(f"{path}: {reason}")


def json_errors(errors: list[tuple[Path, str]]) -> list[dict[str, str]]:
    return [{"file": str(path), "message": reason} for path, reason in errors]


def _message(finding: Finding) -> str:
    return f"{finding.changed}; {finding.advice}"


def _summary(report: CheckResult, fixed: str) -> str:
    found = count(len(report.findings), "finding")
    parts = [f"{report.fixed:,} {fixed}, {found} left" if report.fixed else found]
    fixes = Counter(finding.fix for _, finding in report.findings)
    if fixes["safe"]:
        parts.append(f"{fixes['safe']:,} fixable with --fix")
    if fixes["unsafe"]:
        parts.append(f"{fixes['unsafe']:,} fixable with --fix --unsafe-fixes")
    if report.notes:
        parts.append(f"{count(len(report.notes), 'note')} on the report")
    if report.errors:
        parts.append(count(len(report.errors), "error"))
    return f"Checked {count(report.files, 'file')}: {', '.join(parts)}."


def _annotate(message: str, **properties: object) -> None:
    fields = ",".join(f"{key}={_escaped(str(value), ':,')}" for key, value in properties.items())
    write_line(f"::error {fields}::{_escaped(message, '')}")


def _escaped(text: str, separators: str) -> str:
    special = f"%\r\n{separators}"
    return printable("".join(f"%{ord(c):02X}" if c in special else c for c in text))


WRITERS = {"text": write_text, "json": write_json, "github": write_github}
