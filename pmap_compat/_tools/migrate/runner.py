"""Runs of the program, each in a fresh copy of the project, so that none sees another's files."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pmap_compat._tools.migrate.project_files import Project
from pmap_compat._tools.source.changes import Change
from pmap_compat._tools.trace import watching
from pmap_compat._tools.trace.spool import Spool

# Past these limits a file or a folder is linked, not copied. A change to it is then undone.
_LARGEST_FILE, _MOST_BYTES, _MOST_ENTRIES = 32 << 20, 512 << 20, 1000
_LEVELS_ABOVE = 2  # whose other entries are linked too, for paths such as ../data
_WATCHER = "pmap_compat._tools.migrate.watcher"
_DEFAULT_SETTINGS: dict[str, Any] = {
    "follows_flow": False,
    "helper": None,
    "jitted": [],
    "original": None,
}

Ending = tuple[str | None, int | None]  # the first two fields of a `Run`


class Judged(NamedTuple):
    """How all of one leaf of the edited program's result stands to the original's."""

    difference: str | None = None
    needed_noise: bool = False


class Kept(NamedTuple):
    """One leaf of a call's result."""

    dtype: str
    shape: tuple[int, ...]
    equal_rows: bool
    elements: np.ndarray  # evenly spaced along each axis
    judged: Judged | None = None


Result = dict[str, Kept]  # by path


@dataclasses.dataclass
class Run:
    failure: str | None  # why it did not run to its end
    stopped_by: int | None  # a signal
    is_intact: bool
    spool: str = ""
    log: str = ""  # all that it wrote, if that was hidden
    was_stopped: bool = False
    loaded: dict[str, str] = dataclasses.field(default_factory=dict)  # each file's module name
    reports: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    clocks: dict[str, Any] = dataclasses.field(default_factory=dict)
    printed: str = ""  # process by process
    calls: dict[tuple[int, str], list[Result]] = dataclasses.field(default_factory=dict)
    saved: dict[str, Path] = dataclasses.field(default_factory=dict)


class Runner:
    """`launch(program, spool, is_stock)` runs a command line, and returns how it ended."""

    def __init__(
        self,
        project: Project,
        program: Sequence[str],
        launch: Callable[[list[str], str, bool], Ending],
        settings: dict[str, Any],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._project, self._launch, self._settings = project, launch, settings
        self._cleanup = cleanup
        # Every run has the same path, in case the program prints it.
        self._scratch = cleanup.enter_context(Spool.temporary()).folder.resolve()
        self.copy = self._scratch.joinpath("copy", *project.root.parts[1:][-_LEVELS_ABOVE - 1 :])
        self._folder = self._in_copy(Path.cwd())
        self._program = list(program)
        if program[0] == "--" and (os.path.isabs(program[1]) or self._folder == Path.cwd()):
            self._program[1] = str(self._in_copy(Path(program[1]).resolve()))

    def _in_copy(self, path: Path) -> Path:
        root = self._project.root
        return self.copy / path.relative_to(root) if path.is_relative_to(root) else path

    def watch(self, output_to_stderr: bool) -> Run:
        """Run the program as it is, and follow its values."""
        with _redirected({1: 2} if output_to_stderr else {}):
            return self._run({"follows_flow": True}, (), {})

    def repeat(self, first: Run, changes: Sequence[Change] = (), **observed: Any) -> Run:
        """Run it again in silence: on stock JAX if there are `changes`, or else as it is."""
        log = self._scratch / "log"
        with (
            log.open("wb") as output,
            open(os.devnull, "rb") as nothing,
            _redirected({0: nothing.fileno(), 1: output.fileno(), 2: output.fileno()}),
        ):
            original = first.spool if changes else None
            run = self._run(observed | {"original": original}, changes, first.clocks)
        run.log = log.read_text(errors="replace").replace(f"{self.copy}{os.sep}", "")
        return run

    def _run(self, settings: dict[str, Any], changes: Sequence[Change], clocks: Any) -> Run:
        spool, root = self._cleanup.enter_context(Spool.temporary()), self._project.root
        sources = self._project.sources | {
            c.path.relative_to(root).as_posix(): c.after for c in changes
        }
        (spool.folder / "clocks.json").write_text(json.dumps(clocks))
        settings = _DEFAULT_SETTINGS | self._settings | settings
        settings |= {"root": str(root), "copy": str(self.copy), "sources": list(sources)}
        settings["clocks"] = str(spool.folder / "clocks.json")
        watching.save(spool, f"{_WATCHER}:observer", settings, startup=f"{_WATCHER}:start")
        self._make_copy(sources)
        before, home, outside = _stamps(self.copy), os.getcwd(), {}
        try:
            os.chdir(self._folder)
            ending = self._launch(self._program, str(spool.folder), bool(changes))
        finally:
            os.chdir(home)
            outside = _undo_changes(spool)
        run = _read(spool, ending)
        names = [name for name, stamp in _stamps(self.copy).items() if before.get(name) != stamp]
        kept = Path(shutil.move(self.copy, spool.folder / "copy"))
        run.saved = {name: kept / name for name in names} | outside
        shutil.rmtree(self._scratch / "copy", ignore_errors=True)
        return run

    def _make_copy(self, sources: dict[str, bytes]) -> None:
        root, room = self._project.root, _MOST_BYTES
        self.copy.mkdir(parents=True)
        for original, copy in zip(root.parents, self.copy.parents):
            if copy.is_relative_to(self._scratch / "copy"):
                with contextlib.suppress(OSError):
                    for other in set(os.listdir(original)) - set(os.listdir(copy)):
                        (copy / other).symlink_to(original / other)
        needed = {parent for name in sources for parent in Path(name).parents}
        for source, data in sources.items():
            (self.copy / source).parent.mkdir(parents=True, exist_ok=True)
            (self.copy / source).write_bytes(data)
        pending = [Path()]
        for folder in pending:
            for entry in os.scandir(root / folder):
                name, copy = folder / entry.name, self.copy / folder / entry.name
                if name.as_posix() in sources or entry.name == "__pycache__":
                    continue
                if name in needed or _is_worth_copying(entry):
                    copy.mkdir(exist_ok=True)
                    pending.append(name)
                elif _is_plain_file(entry) and entry.stat().st_size <= min(room, _LARGEST_FILE):
                    shutil.copy2(entry.path, copy)
                    room -= entry.stat().st_size
                else:
                    copy.symlink_to(entry.path)


def _is_plain_file(entry: os.DirEntry[str]) -> bool:
    return entry.is_file(follow_symlinks=False) and os.access(entry.path, os.R_OK)


def _is_worth_copying(entry: os.DirEntry[str]) -> bool:
    if not entry.is_dir(follow_symlinks=False) or entry.name.startswith("."):
        return False
    names = os.listdir(entry.path) if os.access(entry.path, os.R_OK | os.X_OK) else None
    return (
        names is not None
        and len(names) <= _MOST_ENTRIES
        and not {"pyvenv.cfg", "conda-meta"} & {*names}
    )


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each file below `folder`, by its path there."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    own = (path for path in paths if "__pycache__" not in path.parts and not path.is_symlink())
    return {p.relative_to(folder).as_posix(): (p.stat().st_size, p.stat().st_mtime_ns) for p in own}


def _undo_changes(spool: Spool) -> dict[str, Path]:
    """Put back what the run changed outside its copy. Returns the files that it wrote there."""
    changes = [entry[2:] for entry, _ in spool.entries() if entry[0] == "changed"]
    backups: dict[Path, str | None] = {}
    for name, backup, _ in sorted(changes, key=lambda change: change[2]):
        backups.setdefault(Path(name), backup)
    written: dict[str, Path] = {}
    for path, backup in sorted(backups.items()):  # A new folder goes first, with all that is in it.
        if os.path.lexists(path):
            kept = spool.new_file(".written")
            if backup:  # The file itself stays, with its owner and its other names.
                shutil.copyfile(path, kept)
            else:
                shutil.move(path, kept)
            names = _stamps(kept) if kept.is_dir() else [""]
            written |= {str(path / name): kept / name for name in names}
        if backup:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(backup, path)
    return written


def _read(spool: Spool, ending: Ending) -> Run:
    run = Run(*ending, spool.intact, str(spool.folder))
    printed: dict[Any, list[str]] = defaultdict(list)
    calls, ranks = defaultdict(list), {}
    for (kind, process, *fields), data in sorted(spool.entries(), key=lambda entry: entry[0][1]):
        if kind == "printed":
            printed[tuple(process)] += fields
        elif kind == "call":
            ranks[tuple(process)], name, leaves = fields
            calls[fields[0], name].append({path: _kept(data, *rest) for path, *rest in leaves})
        elif kind == "loaded":
            run.loaded.setdefault(*fields)
        elif kind == "facts":
            run.reports += fields
        elif kind == "clocks":
            run.clocks.setdefault(*fields)
        run.was_stopped |= kind == "stopped"
    run.calls = dict(calls)
    order = sorted(printed, key=lambda process: ranks.get(process, -1))
    run.printed = "".join(text for process in order for text in printed[process])
    return run


def _kept(
    data: memoryview, dtype: str, shape: list[int], equal_rows: bool, place: Any, judged: Any
) -> Kept:
    elements = stored_array(data, *place)
    return Kept(dtype, tuple(shape), equal_rows, elements, judged and Judged(*judged))


def stored_array(data: memoryview, dtype: str, shape: list[int], offset: int) -> np.ndarray:
    return np.frombuffer(data, dtype, int(np.prod(shape)), offset).reshape(shape)


@contextlib.contextmanager
def _redirected(descriptors: dict[int, int]) -> Iterator[None]:
    """The program inherits this process's standard streams."""
    sys.stdout.flush()
    sys.stderr.flush()
    with contextlib.ExitStack() as undo:
        for standard, other in descriptors.items():
            saved = os.dup(standard)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, standard)
            os.dup2(other, standard)
        yield
