"""`check --installed`: which distributions use names that JAX has removed."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from pmap_compat._tools.lint import checker
from pmap_compat._tools.lint.errors import SourceError
from pmap_compat._tools.lint.files import storage
from pmap_compat._tools.lint.findings import Remedy, Removal
from pmap_compat._tools.lint.output import json_errors, write_errors
from pmap_compat._tools.lint.rules import stock_pmap
from pmap_compat._tools.lint.terminal import counted, with_progress, write_line

_NOT_USERS = frozenset({"jax", "jaxlib", "pmap-compat"})
_TEST = re.compile(r"(^|/)(tests/|test_(?!util)[^/]*$|conftest\.py$)|_test\.py$")
_IMPORTS_JAX = re.compile(rb"(?:import|from|,)[ \t]+jax\b")
_VERDICTS = {
    Remedy.RUN: "`pmap-compat run` covers it",
    Remedy.ALIASES: "`pmap-compat run --aliases` covers it",
    Remedy.UPGRADE: "only an upgrade covers all of it",
}


@dataclass
class Package:
    name: str
    version: str
    uses: dict[Removal, list[tuple[str, int]]] = field(default_factory=dict)  # file and line
    calls_pmap: bool = False

    @property
    def remedy(self) -> Remedy:
        return max((removal.remedy for removal in self.uses), default=Remedy.RUN)


@dataclass
class Survey:
    packages: list[Package] = field(default_factory=list)
    errors: list[tuple[Path, str]] = field(default_factory=list)

    @property
    def affected(self) -> list[Package]:
        return [package for package in self.packages if package.uses]

    @property
    def only_calling_pmap(self) -> list[Package]:
        return [package for package in self.packages if package.calls_pmap and not package.uses]


def survey(folders: Sequence[Path], codes: Collection[str]) -> Survey:
    """Of the distributions in `folders`, or with none, of those that this Python would import."""
    result, by_name = Survey(), dict[str, metadata.Distribution]()
    for found in metadata.distributions(path=[str(f) for f in folders] or sys.path):
        if (name := _name(found)) and name not in _NOT_USERS:
            by_name.setdefault(name, found)
    for name in with_progress(sorted(by_name), "distribution"):
        package = Package(name, by_name[name].version)
        result.packages.append(package)
        for file, path in _modules(by_name[name]):
            try:
                _examine(package, file, path, codes)
            except SourceError as error:
                result.errors.append((path, str(error)))
    return result


def _name(distribution: metadata.Distribution) -> str | None:
    """None for the remains of an interrupted uninstall."""
    try:
        names = distribution.metadata.get_all("Name")
    except (AttributeError, TypeError, OSError, ValueError):
        return None
    return re.sub(r"[-_.]+", "-", names[0].lower()) if names else None


def _modules(distribution: metadata.Distribution) -> Iterator[tuple[str, Path]]:
    """Its own tests are left out: no program of the user's runs them."""
    for file in sorted(distribution.files or ()):
        if file.suffix == ".py" and not _TEST.search(file.as_posix()):
            path = Path(str(distribution.locate_file(file)))
            if path.exists():
                yield file.as_posix(), path


def _examine(package: Package, file: str, path: Path, codes: Collection[str]) -> None:
    data = storage.read(path)
    if b"jax" not in data or not _IMPORTS_JAX.search(data):
        return
    for finding in checker.check(path, data, codes):
        package.calls_pmap |= finding.rule is stock_pmap.RULE
        if finding.removal:
            package.uses.setdefault(finding.removal, []).append((file, finding.location.line))


def write_text(result: Survey) -> None:
    for package in result.affected:
        write_line(f"{package.name} {package.version}: {_VERDICTS[package.remedy]}")
        for removal, places in sorted(package.uses.items()):
            more = f" and {len(places) - 1} more" if len(places) > 1 else ""
            file, line = places[0]
            write_line(f"  {removal.name} ({removal.remedy.label}): {file}:{line}{more}")
    if callers := ", ".join(f"{p.name} {p.version}" for p in result.only_calling_pmap):
        write_line(f"No removed names, but jax.pmap, whose behaviour `run` restores: {callers}")
    write_errors(result.errors)
    checked = counted(len(result.packages), "distribution")
    write_line(f"Checked {checked}: {len(result.affected)} with removed names.")


def write_json(result: Survey) -> None:
    distributions = [
        {
            "name": package.name,
            "version": package.version,
            "covered_by": package.remedy.label,
            "calls_pmap": package.calls_pmap,
            "uses": [
                {"name": name, "covered_by": remedy.label, "file": file, "line": line}
                for (name, remedy), places in sorted(package.uses.items())
                for file, line in places
            ],
        }
        for package in result.affected + result.only_calling_pmap
    ]
    errors = json_errors(result.errors)
    print(json.dumps({"distributions": distributions, "errors": errors}, indent=2))
    write_errors(result.errors)
