"""What the processes of a run are to record, and the observer that starts them on it."""

from __future__ import annotations

import dataclasses
import json
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from pmap_compat._tools.baseline.model import Limits, Tolerance
from pmap_compat._tools.baseline.tap import Observer, Origin, observing, tapped
from pmap_compat._tools.spool import Spool


@dataclass(frozen=True)
class Plan:
    limits: Limits
    tolerance: Tolerance = field(default_factory=Tolerance)
    baseline: tuple[str, str] | None = None  # folder and stem, when comparing
    launcher: int | None = None  # the parent of the program's first process
    directory: str = field(default_factory=os.getcwd)  # file names are stored relative to it

    def save(self, spool: Spool) -> None:
        (spool.folder / "plan.json").write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def load(cls, spool: Spool) -> Plan:
        fields = json.loads((spool.folder / "plan.json").read_text())
        fields["limits"] = Limits(**fields["limits"])
        fields["tolerance"] = Tolerance(**fields["tolerance"])
        return cls(**fields)


class LazyRecorder:
    """Makes a recorder at the first call in each process: it imports NumPy and JAX."""

    def __init__(self, spool: Spool, *, first_process: bool = False) -> None:
        self._spool = spool
        self._first_pid = os.getpid() if first_process else None
        self._recorders: dict[int, Observer] = {}
        self._lock = threading.Lock()

    def observe(self, origin: Origin, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        pid = os.getpid()
        if pid not in self._recorders:
            with self._lock, self._spool.guard("start recording"):
                self._start(pid)
        if pid not in self._recorders:
            return function(*args, **kwargs)
        return self._recorders[pid].observe(origin, function, args, kwargs)

    def _start(self, pid: int) -> None:
        from pmap_compat._tools.baseline.recorder import Recorder

        if pid not in self._recorders and self._spool.intact:
            plan = Plan.load(self._spool)
            is_first = pid == self._first_pid or os.getppid() == plan.launcher
            self._recorders[pid] = Recorder(self._spool, plan, first_process=is_first)


def watch(folder: str, undo: ExitStack) -> None:
    """Carry out the plan in the spool at `folder` on this process's calls."""
    undo.enter_context(tapped())
    undo.enter_context(observing(LazyRecorder(Spool(folder))))
