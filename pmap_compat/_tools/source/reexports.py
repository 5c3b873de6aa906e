"""JAX's modules that a file gets from another of its project: `from common import jnp`."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from pmap_compat._tools.source.documents import storage
from pmap_compat._tools.source.documents.python_file import PythonFile
from pmap_compat._tools.source.errors import SourceError
from pmap_compat._tools.source.names import Names, is_jax
from pmap_compat._tools.source.scopes import Scopes
from pmap_compat._tools.source.text import parse
from pmap_compat._tools.source.tree import Tree

_MOST_PARTS = 12  # A name that grows at each step would be followed for ever.


class Reexports:
    """Reads each module once, so make a new one for each run over a project."""

    def __init__(self) -> None:
        self._exports = functools.cache(_exports)
        self._roots = functools.cache(_roots)
        self._answers: dict[tuple[Path, str], str | None] = {}

    def in_jax(self, folder: Path, name: str) -> str | None:
        """For a file in `folder`: "jax.numpy.clip" for "common.jnp.clip", if that is what it is."""
        if is_jax(name):
            return name
        if (folder, name) not in self._answers:
            self._answers[folder, name] = None  # for modules that import each other
            found = (self.in_jax(*step) for step in self._one_step_back(folder, name))
            self._answers[folder, name] = next(filter(None, found), None)
        return self._answers[folder, name]

    def _one_step_back(self, folder: Path, name: str) -> Iterator[tuple[Path, str]]:
        """Each folder and name under which a module of the project may have imported `name`."""
        level, parts = len(name) - len(name.lstrip(".")), name.lstrip(".").split(".")
        if len(parts) > _MOST_PARTS:
            return
        relative = [folder, *folder.parents][level - 1 : level]
        for root in relative if level else self._roots(folder, parts[0]):
            # Not the last part: a function that is passed on is reported where it is imported.
            for depth in range(0 if level else 1, len(parts) - 1):
                module, (word, *rest) = root.joinpath(*parts[:depth]), parts[depth:]
                for file in (module / "__init__.py", Path(f"{module}.py")):
                    meanings, starred = self._exports(file)
                    origins = [meanings[word]] if word in meanings else []
                    for origin in origins or [f"{star}.{word}" for star in starred]:
                        yield file.parent, ".".join([origin, *rest])


def _roots(folder: Path, package: str) -> list[Path]:
    """The folders that are likely to be on the import path, and hold `package`."""
    above = [folder, *folder.parents, Path.cwd()]
    roots = dict.fromkeys([*above, *(root / "src" for root in above)])
    return [r for r in roots if os.path.isdir(r / package) or os.path.isfile(r / f"{package}.py")]


def _exports(file: Path) -> tuple[dict[str, str], list[str]]:
    try:
        tree = Tree(parse(PythonFile(storage.read(file)).text.code))
    except SourceError:  # There is no such module, or the scan reports its fault.
        return {}, []
    names = Names(tree, Scopes(tree))
    return names.exported(), names.starred
