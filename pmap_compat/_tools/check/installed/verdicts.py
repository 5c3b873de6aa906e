"""A verdict for each distribution: the least that makes it run, or what nothing restores."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pmap_compat._older import UNSERVED_USES, Version
from pmap_compat._older.versions import NEWEST, OLDEST, USUAL
from pmap_compat._tools.check.analysis.uses import entry_for
from pmap_compat._tools.check.installed import distributions, pins, probe
from pmap_compat._tools.check.installed.needs import Need, Source
from pmap_compat._tools.check.installed.probe import Run
from pmap_compat._tools.check.rules._removed import code_for
from pmap_compat._tools.check.terminal import with_progress

_NOT_USERS = frozenset({"jax", "jaxlib", "pmap-compat"})
_SIDE_FOLDERS = frozenset({"contrib", "experimental", "internal"})
_Lacking = Callable[[Run | None], Mapping[str, str]]


@dataclass
class Package:
    name: str
    version: str
    source: Source
    oldest_jax: pins.Release
    pins: list[pins.Pin]
    failing: list[Need] = field(default_factory=list)  # on stock JAX
    run: Run = field(default_factory=Run)  # the least that restores the most
    unrestored: list[Need] = field(default_factory=list)  # under that
    cannot_import: bool = False  # even under that

    @property
    def interprets_jaxprs(self) -> bool:
        """In a way that no restored name can serve, and not just in a side module."""
        files = [need.file for need in self.unrestored if need.name in UNSERVED_USES]
        return any(_SIDE_FOLDERS.isdisjoint(file.split("/")) for file in files)


@dataclass
class Survey:
    packages: list[Package] = field(default_factory=list)
    errors: list[tuple[Path, str]] = field(default_factory=list)
    too_old: list[pins.Pin] = field(default_factory=list)  # the installed NumPy and SciPy
    unlisted: list[str] = field(default_factory=list)  # they need JAX, but do not list their files
    together: Run | None = None  # what serves all that need no upgrade, as well as their own runs

    @property
    def affected(self) -> list[Package]:
        return [p for p in self.packages if p.failing or p.unrestored or p.pins]

    @property
    def only_calling_pmap(self) -> list[Package]:
        affected = {package.name for package in self.affected}
        return [p for p in self.packages if p.source.calls_pmap and p.name not in affected]


def survey(folders: Sequence[Path], codes: Collection[str]) -> Survey:
    result = _read(folders)
    needs = [need for package in result.packages for need in package.source.needs]
    names = {need.name for need in needs}
    names.update(name for need in needs for test in need.conditions for name in test.names)
    lacking: _Lacking = functools.cache(functools.partial(probe.lacking, names))

    def failing(package: Package, run: Run | None) -> list[Need]:
        absent = lacking(run)
        return [
            need._replace(name=absent[need.name])
            for need in package.source.needs
            if need.name in absent and code_for(absent[need.name]) in codes
            if not _is_dead(need, package.oldest_jax)
            if all(test.holds(lambda name: name not in absent) for test in need.conditions)
        ]

    def best(packages: list[Package]) -> Run:
        oldest = max((package.oldest_jax for package in packages), default=())
        versions = _versions([need for p in packages for need in p.failing], oldest)
        runs = [Run(), *map(Run, versions)]  # Of equally good ones, the first wins.
        return min(runs, key=lambda run: sum(len(failing(p, run)) for p in packages))

    for package in result.packages:
        package.failing = failing(package, None)
        package.run = best([package])
        package.unrestored = failing(package, package.run)
        if files := {need.file for need in package.unrestored if need.on_import}:
            package.cannot_import = bool(files & package.source.loaded_with_package())
    usable = [p for p in result.affected if not (p.cannot_import or p.interprets_jaxprs)]
    run = best(usable)
    if all(len(failing(package, run)) <= len(package.unrestored) for package in usable):
        result.together = run
    return result


def _versions(needs: list[Need], oldest: pins.Release) -> list[Version]:
    """The usual version, the last that had each name, and the oldest that the packages allow."""
    lasts = {entry.last for need in needs if (entry := entry_for(need.name))}
    major, minor, patch, *_ = *oldest, 0, 0, 0
    floor = min(max((major, minor, patch), OLDEST), NEWEST)
    ordered = dict.fromkeys([USUAL, *sorted(lasts, reverse=True), floor])
    return [version for version in ordered if version >= floor] if lasts else []


def _is_dead(need: Need, oldest_jax: pins.Release) -> bool:
    """Whether the code fails on every JAX that its package allows, and so is no news."""
    entry = entry_for(need.name)
    return entry is not None and not need.on_import and not pins.is_below(oldest_jax, entry.gone)


def _read(folders: Sequence[Path]) -> Survey:
    result, found = Survey(), distributions.by_name(folders)
    oldest = pins.floors(probe.VERSION, probe.IS_LIVE)
    for name in with_progress(sorted(found.keys() - _NOT_USERS), "distribution"):
        distribution = found[name]
        version, requirements = distribution.version, distribution.requires or []
        files = distributions.modules(distribution)
        if files is None and any(requirement.startswith("jax") for requirement in requirements):
            result.unlisted.append(f"{name} {version}")
        if name in oldest and pins.is_below(pins.release(version), oldest[name]):
            result.too_old.append(pins.Pin(f"{name} {version}", pins.needed(name, oldest[name])))
        source, broken = Source(files or {}, probe.VERSION), list(pins.broken(requirements, oldest))
        result.packages.append(
            Package(name, version, source, pins.floor(requirements, "jax"), broken)
        )
        result.errors += source.errors
    return result
