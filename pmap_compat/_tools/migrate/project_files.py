"""The Python files of the user's project, as they were when the command began."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from pmap_compat._tools.check.analysis.module import Context, Module
from pmap_compat._tools.source.discovery import source_files
from pmap_compat._tools.source.document import PythonFile, is_notebook, read_source
from pmap_compat._tools.source.reexports import Reexports
from pmap_compat._tools.source.text import SourceError, parse

LIBRARIES = "jax.", "flax.", "numpy."  # the beginnings of names that are not the project's


class File(Module):
    def __init__(self, path: Path, name: str, data: bytes, reexports: Reexports) -> None:
        self.path, self.name, self.data = path, name, data
        self.stem = _module_word(name)
        self.document = PythonFile(data)
        context = Context(in_jax=functools.partial(reexports.in_jax, path.parent))
        super().__init__(self.document.text, parse(self.document.text.code), context)

    def imported_modules(self) -> set[str]:
        """Each name that may be a module which it imports. A relative one begins with dots."""
        aliases = self.tree.all(ast.alias)
        is_plain = {alias: isinstance(self.tree.parents[alias], ast.Import) for alias in aliases}
        return {x.name if is_plain[x] else self.names.imported(x) for x in aliases}


class Project:
    """Files are named by their path below `root`, and parsed only if they belong to the program."""

    def __init__(self, root: Path, script: Path | None = None) -> None:
        self.root = root
        paths = [*source_files(root, lambda _: False, lambda _: None), *filter(None, [script])]
        self.sources: dict[str, bytes] = {}
        for path in paths:
            is_own = Path(os.path.realpath(path)).is_relative_to(root)
            if is_own and not is_notebook(path):
                with contextlib.suppress(SourceError):  # The program cannot import it either.
                    self.sources[path.relative_to(root).as_posix()] = read_source(path)
        self.files: dict[str, File] = {}  # those of the program
        self.importers: dict[str, File] = {}  # others, such as its tests, that import from those
        self._homes: dict[ast.AST, File] = {}
        self._reexports = Reexports()

    def numbered(self, offsets: dict[str, int]) -> dict[int | None, ast.AST]:
        """The nodes of the files that a process loaded, by the numbers that it gave them."""
        return {
            offset + i: node
            for name, offset in offsets.items()
            for i, node in enumerate(ast.walk(self.add(name).tree.root))
        }

    def add(self, name: str) -> File:
        if name not in self.files:
            self.files[name] = self._parsed(name)
        return self.files[name]

    def complete(self, loaded: dict[str, str]) -> None:
        """Add the files that the program may import later, and find those that import its own.

        `loaded` has the module name of each file that it did import.
        """
        roots = {import_root(name, module) for name, module in loaded.items()}
        pending = [self.add(name) for name in loaded]
        for file in pending:
            for found in self._readable(sorted(self._imports(file, roots) - self.files.keys())):
                self.files[found.name] = found
                pending.append(found)
        mention = re.compile("|".join(re.escape(file.stem) for file in pending).encode())
        others = (name for name in self.sources if name not in self.files)
        for file in self._readable(x for x in others if mention.search(self.sources[x])):
            if self._imports(file, {*roots, PurePosixPath(file.name).parent}) & self.files.keys():
                self.importers[file.name] = file

    def _imports(self, file: File, roots: set[PurePosixPath]) -> set[str]:
        found = set()
        for dotted in file.imported_modules():
            level, words = len(dotted) - len(dotted.lstrip(".")), dotted.lstrip(".").split(".")
            for root in PurePosixPath(file.name).parents[level - 1 : level] if level else roots:
                for path in (root.joinpath(*words[: i + 1]) for i in range(len(words))):
                    found |= {f"{path}.py", f"{path}/__init__.py"}
        return found & self.sources.keys()

    def with_importers(self) -> list[File]:
        return [*self.files.values(), *self.importers.values()]

    def home(self, node: ast.AST) -> File:
        return self._homes[node]

    def parent(self, node: ast.AST) -> ast.AST:
        return self._homes[node].tree.parents[node]

    def dotted(self, node: ast.AST) -> str:
        """The imported name that `node` stands for, or ""."""
        return self._homes[node].names.dotted(node) or ""

    def place(self, node: ast.AST) -> str:
        return f"{self._homes[node].name}:{node.lineno}"  # type: ignore[attr-defined]

    def quote(self, node: ast.AST) -> str:
        """`file:line: code`."""
        text = self._homes[node].text
        start = text.line_start(text.start(node))
        return f"{self.place(node)}: {text.code[start : text.line_end(start)[0]].strip()}"

    def _readable(self, names: Iterable[str]) -> Iterator[File]:
        for name in list(names):
            with contextlib.suppress(SourceError):  # It cannot be imported.
                yield self._parsed(name)

    def _parsed(self, name: str) -> File:
        file = File(self.root / name, name, self.sources[name], self._reexports)
        self._homes.update(dict.fromkeys([file.tree.root, *file.tree.parents], file))
        return file


def import_root(name: str, module: str) -> PurePosixPath:
    """The folder from which the file `name` was imported as `module`."""
    path = PurePosixPath(name)
    return path.parents[min(module.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]


def _module_word(name: str) -> str:
    path = Path(name)
    return path.parent.name if path.stem == "__init__" else path.stem
