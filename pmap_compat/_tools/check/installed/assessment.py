"""A verdict for each distribution: the least that makes it run, or what nothing restores."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pmap_compat._older import Version
from pmap_compat._older.versions import NEWEST, OLDEST, USUAL, oldest_jax_allowed
from pmap_compat._tools.check.analysis.jax_uses import entry_for
from pmap_compat._tools.check.installed import availability, distributions, importing
from pmap_compat._tools.check.installed.availability import RunCommand
from pmap_compat._tools.check.installed.distributions import Pin
from pmap_compat._tools.check.installed.needs import LibrarySource, NeededName
from pmap_compat._tools.check.rules._removed import code_for
from pmap_compat._tools.terminal import with_progress

_NOT_USERS = frozenset({"jax", "jaxlib", "pmap-compat"})


@dataclass
class Library:
    name: str
    version: str
    source: LibrarySource
    oldest_jax: Version
    pins: list[Pin]
    modules: list[str]  # those that may be imported to try it
    failing: list[NeededName] = field(default_factory=list)  # on stock JAX
    run: RunCommand = field(default_factory=RunCommand)  # the user's, or the least that serves best
    unrestored: list[NeededName] = field(default_factory=list)  # under that
    import_error: str | None = None  # None if no import was tried, and empty if it worked

    @property
    def cannot_import(self) -> bool:
        if self.import_error is not None:
            return bool(self.import_error)
        return any(need.on_import for need in self.at_the_core(self.unrestored))

    @property
    def was_run_for(self) -> str | None:
        """The `--written-for` under which this project's tests run a program on this release."""
        release = f"{self.name}=={self.version}"
        return next((jax for jax, pins in distributions.tried().items() if release in pins), None)

    def at_the_core(self, needs: list[NeededName]) -> list[NeededName]:
        """Those in the files that its plain import loads. A program may never load the others."""
        return [need for need in needs if need.file in self.source.loaded_with_package]


@dataclass
class Verdicts:
    packages: list[Library] = field(default_factory=list)
    errors: list[tuple[Path, str]] = field(default_factory=list)
    too_old: list[Pin] = field(default_factory=list)  # the installed NumPy and SciPy
    unlisted: list[str] = field(default_factory=list)  # they need JAX, but do not list their files
    together: RunCommand = field(default_factory=RunCommand)  # under which imports were tried
    left_short: list[Library] = field(default_factory=list)  # by that, against their own command

    @property
    def affected(self) -> list[Library]:
        return [p for p in self.packages if p.failing or p.unrestored or p.pins or p.import_error]

    @property
    def only_calling_pmap(self) -> list[Library]:
        affected = {package.name for package in self.affected}
        return [p for p in self.packages if p.source.calls_pmap and p.name not in affected]


def judge(folders: Sequence[Path], codes: Collection[str], written_for: Version | None) -> Verdicts:
    """By `written_for`, or without one, by the version that serves each library best."""
    result = _read(folders)
    needs = [need for library in result.packages for need in library.source.needs]
    names = {need.name for need in needs}
    names.update(name for need in needs for test in need.conditions for name in test.names)

    @functools.cache
    def lacking(run: RunCommand | None) -> Mapping[str, str]:
        return availability.lacking(names, run)

    def failing(library: Library, run: RunCommand | None) -> list[NeededName]:
        absent = lacking(run)
        return [
            need._replace(name=absent[need.name])
            for need in library.source.needs
            if need.name in absent and code_for(absent[need.name]) in codes
            if not _is_dead(need, library.oldest_jax)
            if all(test.holds(lambda name: name not in absent) for test in need.conditions)
        ]

    def best(libraries: list[Library]) -> RunCommand:
        def shortfall(run: RunCommand) -> tuple[int, int]:
            left = [(library, failing(library, run)) for library in libraries]
            return sum(len(p.at_the_core(ns)) for p, ns in left), sum(len(ns) for _, ns in left)

        if written_for:
            return RunCommand(written_for)
        # Of equally good ones, the first wins.
        return min([RunCommand(), *map(RunCommand, _versions(libraries))], key=shortfall)

    for library in result.packages:
        library.failing = failing(library, None)
        library.run = best([library])
        library.unrestored = failing(library, library.run)
    usable = [library for library in result.affected if not library.cannot_import]
    result.together = best(usable)
    result.left_short = [
        library
        for library in usable
        if len(library.at_the_core(failing(library, result.together)))
        > len(library.at_the_core(library.unrestored))
    ]
    if availability.IS_LIVE:
        _try_imports(result, folders)
    return result


def _try_imports(result: Verdicts, folders: Sequence[Path]) -> None:
    """Under one command for all, as a program would import them."""
    libraries = [library for library in result.packages if library.source.needs and library.modules]
    modules = [module for library in libraries for module in library.modules]
    errors = importing.errors(modules, folders, result.together.version)
    for library in libraries:
        library.import_error = next(filter(None, map(errors.get, library.modules)), "")


def _versions(libraries: list[Library]) -> list[Version]:
    """The usual version, the last that had each name, and the oldest that the libraries allow."""
    failing = [need for library in libraries for need in library.failing]
    lasts = {entry.last for need in failing if (entry := entry_for(need.name))}
    floor = min(max((library.oldest_jax for library in libraries), default=OLDEST), NEWEST)
    ordered = dict.fromkeys([USUAL, *sorted(lasts, reverse=True), floor])
    return [version for version in ordered if version >= floor] if lasts else []


def _is_dead(need: NeededName, oldest_jax: Version) -> bool:
    """Whether the code fails on every JAX that its library allows, and so is no news."""
    entry = entry_for(need.name)
    return entry is not None and not need.on_import and entry.gone <= oldest_jax


def _read(folders: Sequence[Path]) -> Verdicts:
    result, found = Verdicts(), distributions.by_name(folders)
    floors = distributions.floors(availability.VERSION, availability.IS_LIVE)
    for name in with_progress(sorted(found.keys() - _NOT_USERS), "distribution"):
        distribution = found[name]
        version, requirements = distribution.version, distribution.requires or []
        files = distributions.modules(distribution)
        if files is None and any(requirement.startswith("jax") for requirement in requirements):
            result.unlisted.append(f"{name} {version}")
        for pin in distributions.broken([f"{name}=={version}"], floors):
            result.too_old.append(pin._replace(requirement=f"{name} {version}"))
        source = LibrarySource(files or {}, availability.VERSION)
        # An editable install is the user's own work, and a wheel may hold scripts or examples
        # beside its library. Importing those could start them.
        is_own_work = distributions.editable_folder(distribution) is not None
        modules = [
            module
            for module in source.packages
            if not is_own_work and distributions.normalized(module.partition(".")[0]) in name
        ]
        pins = list(distributions.broken(requirements, floors))
        floor = oldest_jax_allowed(requirements)
        result.packages.append(Library(name, version, source, floor, pins, modules))
        result.errors += source.errors
    return result
