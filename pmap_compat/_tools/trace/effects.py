"""What a process does to the world, noted so that two runs of a program can be held together.

That is what it prints and logs, and the files that it changes outside its own folder. Clock
readings are noted too, so that a second run can be given the same ones. This imports no jax.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pmap_compat._import_hook import after_import

_CLOCKS = "time", "perf_counter", "monotonic", "process_time", "time_ns", "perf_counter_ns"
_MOST_READINGS = 100_000
_WRITING = os.O_WRONLY | os.O_RDWR

_silent = threading.local()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop what this thread prints, while a tool runs the program's code for its own ends."""
    _silent.now = True
    try:
        yield
    finally:
        _silent.now = False


def copy_output(add: Callable[[str], None], folder: str) -> None:
    """Tell `add` of all that goes to `sys.stdout`, and of what the code in `folder` logs."""
    if sys.stdout is not None:
        sys.stdout = _Tee(sys.stdout, add)
    make_record = logging.getLogRecordFactory()

    def noting(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if str(record.pathname).startswith(folder) and not getattr(_silent, "now", False):
            with contextlib.suppress(TypeError, ValueError):  # logging reports a bad format itself
                add(f"{record.getMessage()}\n")
        return record

    logging.setLogRecordFactory(noting)


class _Tee:
    def __init__(self, stream: Any, add: Callable[[str], None]) -> None:
        self._stream, self._add = stream, add

    def write(self, text: str) -> int:
        if getattr(_silent, "now", False):
            return len(text)
        written = self._stream.write(text)
        self._add(text)
        return written

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def fix_chance() -> None:
    """Seed the global generators, which a program may never seed itself."""
    for name in ("random", "numpy.random"):
        after_import(name, lambda name=name: sys.modules[name].seed(0))  # type: ignore[misc]


def fix_clocks(folder: str, earlier: dict[str, list[float]]) -> dict[str, list[float]]:
    """Give the code in `folder` the `earlier` readings while they last. Returns what it gets."""
    readings: dict[str, list[float]] = {name: [] for name in _CLOCKS}
    for name in _CLOCKS:
        clock = _Clock(getattr(time, name), folder, iter(earlier.get(name, ())), readings[name])
        setattr(time, name, clock)
    return readings


class _Clock:
    """Not a function, which would turn into a method where a class keeps it."""

    def __init__(
        self, real: Callable[[], float], folder: str, earlier: Iterator[float], given: list[float]
    ) -> None:
        self._real, self._folder, self._earlier, self._given = real, folder, earlier, given
        self.__name__ = self.__qualname__ = real.__name__

    def __call__(self) -> float:
        caller = sys._getframe().f_back
        if caller is None or not caller.f_code.co_filename.startswith(self._folder):
            return self._real()
        reading = next(self._earlier, None) or self._real()
        if len(self._given) < _MOST_READINGS:
            self._given.append(reading)
        return reading


def guard_files(
    own: tuple[str, ...], backup: Callable[[], Path], add: Callable[[str, str | None], None]
) -> None:
    """Before a path outside the folders `own` first changes, call `add` with it and a copy of it.

    The copy is None if the path is new. Caches are left out, and so is what a library changes
    without Python's own file functions, unless that lies in a new folder.
    """
    known: set[str] = set()
    busy = threading.local()
    exempt = (*own, sys.prefix + os.sep, "/dev/", "/proc/", "/sys/")

    def before_change(given: Any, keeps_contents: bool = False) -> None:
        if isinstance(given, int) or (path := os.path.realpath(os.fsdecode(given))) in known:
            return
        if f"{path}{os.sep}".startswith(exempt) or "cache" in path.lower():
            return
        if not os.path.lexists(path):
            known.add(path)
            add(path, None)
        elif os.path.isfile(path) and not keeps_contents:
            known.add(path)
            add(path, str(shutil.copy2(path, backup())))

    def before_removal(given: Any) -> None:
        before_change(given)
        for folder, _, files in os.walk(os.fsdecode(given)):
            for name in files:
                before_change(os.path.join(folder, name))

    def audit(event: str, args: tuple[Any, ...]) -> None:
        is_writing = event == "open" and args[2] & _WRITING
        is_other = event in ("os.mkdir", "os.rename", "os.remove", "shutil.rmtree")
        if not (is_writing or is_other) or getattr(busy, "now", False):
            return
        busy.now = True
        try:
            if is_writing:  # Others may append to the same log, so that is never undone.
                before_change(args[0], keeps_contents=bool(args[2] & os.O_APPEND))
            elif args[-1] in (-1, None):  # The path is not relative to an open folder.
                (before_change if event == "os.mkdir" else before_removal)(args[0])
                if event == "os.rename":
                    before_change(args[1])
        finally:
            busy.now = False

    sys.addaudithook(audit)
