"""A survey as text or JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

from pmap_compat._errors import count
from pmap_compat._older import UNSERVED_USES, Level, format_version
from pmap_compat._tools.check.analysis.uses import entry_for
from pmap_compat._tools.check.installed import probe
from pmap_compat._tools.check.installed.needs import Need
from pmap_compat._tools.check.installed.verdicts import Package, Survey
from pmap_compat._tools.check.output import json_errors, write_errors
from pmap_compat._tools.check.terminal import write_line

_MOST_NAMES = 6  # on one line; the JSON has them all


def write_text(survey: Survey) -> None:
    for package in survey.affected:
        write_line(f"{package.name} {package.version}: {'; '.join(_verdict(package))}")
    if callers := ", ".join(f"{p.name} {p.version}" for p in survey.only_calling_pmap):
        write_line(f"No removed names, but jax.pmap, whose behaviour `run` restores: {callers}")
    for warning in _warnings(survey):
        write_line(warning)
    write_errors(survey.errors)
    checked, jax = count(len(survey.packages), "distribution"), format_version(probe.VERSION)
    summary = f"Checked {checked} against JAX {jax}: {len(survey.affected)} affected."
    if survey.together is None:
        summary += " No one version serves them all, so upgrade those that need the oldest."
    elif survey.together.written_for:
        summary += f" For those that you keep, use `pmap-compat {survey.together}`,"
        summary += " or the version that your program last ran on if it is in their ranges."
    write_line(summary)


def _verdict(package: Package) -> Iterator[str]:
    if package.cannot_import:
        fatal_first = sorted(package.unrestored, key=lambda need: not need.on_import)
        yield f"upgrade, since it cannot be imported; nothing restores {_listed(fatal_first)}"
    elif package.interprets_jaxprs:
        yield f"upgrade, since it interprets jaxprs; nothing restores {_listed(package.unrestored)}"
    elif package.unrestored:
        yield f"upgrade if you use the code that needs {_listed(package.unrestored)}"
        if package.run.written_for or len(package.failing) > len(package.unrestored):
            yield f"`pmap-compat {package.run}`{_range(package)} covers the rest"
    elif package.failing:
        yield f"`pmap-compat {package.run}`{_range(package)} covers it"
    for pin in package.pins:
        yield f"it pins {pin.requirement}, but needs a release that allows {pin.needed}"


def _range(package: Package) -> str:
    """The version also chooses defaults, so users should keep their own if it serves."""
    version = package.run.written_for
    entries = filter(None, (entry_for(need.name) for need in package.failing))
    restored = [entry for entry in entries if entry.is_restored(written_for=version)]
    last = min((entry.last for entry in restored if entry.level is not Level.RUN), default=None)
    return f" (or up to {format_version(last)})" if version and last and last > version else ""


def _listed(needs: Iterable[Need]) -> str:
    first: dict[str, Need] = {}
    for need in needs:
        first.setdefault(need.name, need)
    words = [
        f"{'the old ' * (name in UNSERVED_USES)}{name} ({need.file}:{need.line})"
        for name, need in first.items()
    ]
    more = f" and {len(words) - _MOST_NAMES} more" * (len(words) > _MOST_NAMES)
    return ", ".join(words[:_MOST_NAMES]) + more


def _warnings(survey: Survey) -> Iterator[str]:
    for pin in survey.too_old:
        yield f"{pin.requirement} is too old for today's JAX, which needs {pin.needed}."
    if survey.unlisted:
        yield f"Not checked, since they do not list their files: {', '.join(survey.unlisted)}."
    if not probe.IS_LIVE:
        yield (
            "The installed JAX still has the legacy pmap, so only the names that pmap_compat knows "
            "of were checked. Check again after upgrading JAX."
        )


def write_json(survey: Survey) -> None:
    document = {
        "distributions": [_as_json(p) for p in survey.affected + survey.only_calling_pmap],
        "errors": json_errors(survey.errors),
        "jax": format_version(probe.VERSION),
        "warnings": list(_warnings(survey)),
    }
    print(json.dumps(document, indent=2))
    write_errors(survey.errors)


def _as_json(package: Package) -> dict[str, object]:
    uses = {need[:3]: _restored_by(need, package) for need in package.failing}
    uses |= {need[:3]: "upgrade" for need in package.unrestored}
    version = package.run.written_for
    return {
        "name": package.name,
        "version": package.version,
        "covered_by": "upgrade" if package.unrestored or package.pins else str(package.run),
        "written_for": format_version(version) if version else None,
        "imports": not package.cannot_import,
        "calls_pmap": package.source.calls_pmap,
        "uses": [
            {"name": name, "covered_by": remedy, "file": file, "line": line}
            for (name, file, line), remedy in sorted(uses.items())
        ],
        "pins": [pin._asdict() for pin in package.pins],
    }


def _restored_by(need: Need, package: Package) -> str:
    entry = entry_for(need.name)
    return "run" if entry and entry.level is Level.RUN else str(package.run)
