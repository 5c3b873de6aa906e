"""The verdicts as text or JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

from pmap_compat._errors import count
from pmap_compat._older import Level, format_version
from pmap_compat._tools.check.analysis.jax_uses import entry_for
from pmap_compat._tools.check.installed import availability
from pmap_compat._tools.check.installed.assessment import Library, Verdicts
from pmap_compat._tools.check.installed.availability import RunCommand
from pmap_compat._tools.check.installed.needs import NeededName
from pmap_compat._tools.check.output import json_errors, write_errors
from pmap_compat._tools.terminal import write_line

_MOST_NAMES = 6  # on one line; the JSON has them all


def write_text(verdicts: Verdicts) -> None:
    for package in verdicts.affected:
        write_line(
            f"{package.name} {package.version}: {'; '.join(_verdict(package, verdicts.together))}"
        )
    if callers := ", ".join(f"{p.name} {p.version}" for p in verdicts.only_calling_pmap):
        write_line(f"No removed names, but jax.pmap, whose behaviour `run` restores: {callers}")
    for warning in _warnings(verdicts):
        write_line(warning)
    write_errors(verdicts.errors)
    checked, jax = (
        count(len(verdicts.packages), "distribution"),
        format_version(availability.VERSION),
    )
    summary = f"Checked {checked} against JAX {jax}: {len(verdicts.affected)} affected."
    if short := ", ".join(package.name for package in verdicts.left_short):
        summary += (
            f" No one version serves them all: `{verdicts.together}` falls short for {short}."
        )
    elif verdicts.together.written_for:
        summary += f" For those that you keep, use `pmap-compat {verdicts.together}`."
    write_line(summary)


def _verdict(package: Library, together: RunCommand) -> Iterator[str]:
    for pin in package.pins:
        yield f"it pins {pin.requirement}, but needs a release that allows {pin.needed}"
    if package.import_error:
        yield f"it cannot be imported under `{together}`: {package.import_error}"
        return
    command = f"`pmap-compat {package.run}`{_range(package)}"
    if package.cannot_import:
        fatal_first = sorted(package.unrestored, key=lambda need: not need.on_import)
        yield f"it cannot be imported, since `{package.run}` lacks {_listed(fatal_first)}"
    elif package.unrestored:
        yield f"{command} lacks {_listed(package.unrestored)}, so the code there fails"
    elif package.failing:
        yield f"{command} has every name that it uses"
    yield {
        "run": f"this release runs in pmap_compat's tests, for JAX {package.was_run_for}",
        "imported": f"it imports under `{together}`, but was not run",
        "read": "it was only read, not imported or run",
    }[_evidence(package)]


def _evidence(package: Library) -> str:
    """The most that was seen of it."""
    if package.import_error is None or package.cannot_import:
        return "read"
    return "run" if package.was_run_for else "imported"


def _range(package: Library) -> str:
    """The version also chooses defaults, so users should keep their own if it serves."""
    version = package.run.written_for
    entries = filter(None, (entry_for(need.name) for need in package.failing))
    restored = [entry for entry in entries if entry.is_restored(written_for=version)]
    last = min((entry.last for entry in restored if entry.level is not Level.RUN), default=None)
    return f" (or up to {format_version(last)})" if version and last and last > version else ""


def _listed(needs: Iterable[NeededName]) -> str:
    first: dict[str, NeededName] = {}
    for need in needs:
        first.setdefault(need.name, need)
    words = [f"{name} ({need.file}:{need.line})" for name, need in first.items()]
    more = f" and {len(words) - _MOST_NAMES} more" * (len(words) > _MOST_NAMES)
    return ", ".join(words[:_MOST_NAMES]) + more


def _warnings(verdicts: Verdicts) -> Iterator[str]:
    for pin in verdicts.too_old:
        yield f"{pin.requirement} is too old for today's JAX, which needs {pin.needed}."
    if verdicts.unlisted:
        yield f"Not checked, since they do not list their files: {', '.join(verdicts.unlisted)}."
    if not availability.IS_LIVE:
        yield (
            "The installed JAX still has the legacy pmap, so only the names that pmap_compat knows "
            "of were checked. Check again after upgrading JAX."
        )


def write_json(verdicts: Verdicts) -> None:
    document = {
        "distributions": [_as_json(p) for p in verdicts.affected + verdicts.only_calling_pmap],
        "errors": json_errors(verdicts.errors),
        "jax": format_version(availability.VERSION),
        "warnings": list(_warnings(verdicts)),
    }
    print(json.dumps(document, indent=2))
    write_errors(verdicts.errors)


def _as_json(package: Library) -> dict[str, object]:
    uses = {need[:3]: _restored_by(need, package) for need in package.failing}
    uses |= {need[:3]: "upgrade" for need in package.unrestored}
    is_short = package.unrestored or package.pins or package.import_error
    return {
        "name": package.name,
        "version": package.version,
        "covered_by": "upgrade" if is_short else str(package.run),
        "written_for": package.run.version,
        "imports": not package.cannot_import,
        "import_error": package.import_error or None,
        "evidence": _evidence(package),
        "calls_pmap": package.source.calls_pmap,
        "uses": [
            {"name": name, "covered_by": remedy, "file": file, "line": line}
            for (name, file, line), remedy in sorted(uses.items())
        ],
        "pins": [pin._asdict() for pin in package.pins],
    }


def _restored_by(need: NeededName, package: Library) -> str:
    entry = entry_for(need.name)
    return "run" if entry and entry.level is Level.RUN else str(package.run)
