"""A scratch folder through which the processes of a run hand their findings to its launcher.

A process writes JSON lines: a `Journal` appends them, and a `Tally` updates its counters in place.
Everything is written at once, unbuffered: workers are often killed, or leave without running
`atexit`.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pmap_compat._tools.files import map_file

Key = tuple[Any, ...]
MEETING_PLACE = "PMAP_COMPAT_FOLDER"
_ROW = b"[%20d,%24d,%b]\n"  # of a tally, in a width that never changes
_FOR_WRITING = os.O_WRONLY | getattr(os, "O_BINARY", 0)


def meeting_place() -> str:
    """The launcher's working folder, which the hosts of a cluster share more often than /tmp."""
    return os.environ.get(MEETING_PLACE) or os.getcwd()


class Spool:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        # Failure is signalled by removing a file, which works even on a full disk.
        self._token = self.folder / "intact"
        self._attendance = self.folder / "attended"
        # A process that cannot see the folder leaves this instead.
        self._notice = Path(meeting_place(), f".{self.folder.name}.unreachable")
        self._owes_notice = True

    @classmethod
    @contextlib.contextmanager
    def temporary(cls) -> Iterator[Spool]:
        import tempfile  # only launchers need it

        with tempfile.TemporaryDirectory(prefix="pmap-compat-", ignore_cleanup_errors=True) as path:
            spool = cls(os.path.abspath(path))
            spool._token.touch()
            try:
                yield spool
            finally:
                with contextlib.suppress(OSError):
                    spool._notice.unlink()

    @property
    def intact(self) -> bool:
        return self._token.exists() and not os.path.exists(self._notice)

    @property
    def attended(self) -> bool:
        """Whether any process of the run has called `attend`."""
        return self._attendance.exists()

    def attend(self) -> None:
        """Say that this process uses JAX, and find out early if it cannot reach the spool."""
        with self.guard("reach the launcher"):
            self._attendance.touch()

    def leave(self) -> None:
        """The folder may now go, though a thread is still in a call that began before."""
        self._owes_notice = False

    def guard(self, task: str) -> _Guard:
        """Keep a failure of ours from the program, but let the launcher know of it."""
        return _Guard(self, task)

    def spoil(self, task: str, error: Exception) -> None:
        try:
            self._token.unlink()
        except OSError:
            if not os.access(self.folder, os.W_OK):
                self._give_notice()
        else:
            cause = f"{type(error).__name__}: {error}"
            print(f"pmap-compat: could not {task}: {cause}", file=sys.stderr)

    def _give_notice(self) -> None:
        if not self._owes_notice:
            return
        self._owes_notice = False
        message = (
            f"pmap-compat: process {os.getpid()} cannot reach the launcher's folder {self.folder}, "
            "so the report or baseline is incomplete. Start each host's process with pmap-compat, "
            "or set TMPDIR to a folder that all hosts share."
        )
        print(message, file=sys.stderr)
        with contextlib.suppress(OSError):
            self._notice.write_text(f"{message}\nThis file can be deleted.\n", errors="replace")

    def new_file(self, suffix: str) -> Path:
        return self.folder / f"{os.getpid()}-{os.urandom(6).hex()}{suffix}"

    def totals(self) -> dict[Key, tuple[int, int]]:
        """The count and amount of each key, over every `Tally` of the run."""
        totals: dict[Key, tuple[int, int]] = {}
        for file in self.folder.glob("*.tally"):
            rows = _read_lines(file)
            add_totals(totals, ((tuple(key), (count, amount)) for count, amount, key in rows))
        return totals

    def entries(self) -> Iterator[tuple[Any, memoryview]]:
        """Each entry of every `Journal` of the run, with the bytes that its journal attached."""
        for file in sorted(self.folder.glob("*.journal")):
            lines = _read_lines(file)  # before the bytes, to which a lingering worker may still add
            data = map_file(file.with_suffix(".data"))
            yield from ((line, data) for line in lines)


class _Guard:
    """Unlike a generator's context manager, this can be made once and used at every call."""

    def __init__(self, spool: Spool, task: str) -> None:
        self._spool, self._task = spool, task

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._spool.spoil(self._task, error)
        return isinstance(error, Exception)


class Journal:
    """The entries of one process, in order. Make a new one in a forked child."""

    def __init__(self, spool: Spool) -> None:
        self._lines = spool.new_file(".journal")
        self._data = self._lines.with_suffix(".data")
        self._attached: list[bytes | memoryview] = []

    def add(self, entry: Any) -> None:
        with self._data.open("ab") as data:
            data.writelines(self._attached)
        self._attached.clear()
        with self._lines.open("ab") as lines:
            lines.write(f"{json.dumps(entry)}\n".encode())

    def attach(self, data: bytes | memoryview) -> None:
        """Append raw bytes, such as an array's, for the next entry and later ones to point into."""
        self._attached.append(data)


class Tally:
    """Counters kept in a file and updated in place, so that its size does not grow with a run."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._start()

    def _start(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._path = os.fspath(self._spool.new_file(".tally"))
        self._size = 0
        self._rows: dict[Key, _TallyRow] = {}

    def add(self, key: Key, amount: int = 0) -> None:
        if self._pid != os.getpid():  # a forked child counts for itself
            self._start()
        with self._lock:
            row = self._rows.get(key) or self._new_row(key)
            row.count += 1
            row.amount += amount
            _write_at(self._path, row.offset, _ROW % (row.count, row.amount, row.key))

    def _new_row(self, key: Key) -> _TallyRow:
        if not self._rows:  # only then, so that the loss of the file is noticed
            Path(self._path).touch()
        self._rows[key] = row = _TallyRow(json.dumps(key).encode(), self._size)
        self._size += len(_ROW % (0, 0, row.key))
        return row


class _TallyRow:
    def __init__(self, key: bytes, offset: int) -> None:
        self.key, self.offset, self.count, self.amount = key, offset, 0, 0


def _write_at(path: str, offset: int, data: bytes) -> None:
    # This runs at every call, and `open` is slower. A file that stayed open could be closed by the
    # program, and its number given to one of the program's own.
    file = os.open(path, _FOR_WRITING)
    try:
        os.lseek(file, offset, os.SEEK_SET)
        os.write(file, data)
    finally:
        os.close(file)


def add_totals(
    totals: dict[Key, tuple[int, int]], more: Iterable[tuple[Key, tuple[int, int]]]
) -> None:
    for key, (count, amount) in more:
        before = totals.get(key, (0, 0))
        totals[key] = before[0] + count, before[1] + amount


def _read_lines(file: Path) -> list[Any]:
    """The JSON lines of a file, without a last one that a killed process left unfinished."""
    return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]]
