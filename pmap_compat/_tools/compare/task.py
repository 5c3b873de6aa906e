"""What the processes of a run are to record."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from pmap_compat._tools.compare.model import Limits, Recording, Tolerance
from pmap_compat._tools.trace import watching
from pmap_compat._tools.trace.spool import Spool


@dataclasses.dataclass(frozen=True)
class Task:
    limits: Limits
    tolerance: Tolerance = dataclasses.field(default_factory=Tolerance)
    baseline: tuple[str, str] | None = None  # folder and stem, when comparing
    replay: bool = False
    launched: bool = False  # whether the program's first process is a child of this one
    pid: int = dataclasses.field(default_factory=os.getpid)
    directory: str = dataclasses.field(default_factory=os.getcwd)  # what file names are relative to

    def save(self, spool: Spool, baseline: Iterable[Recording] = ()) -> None:
        functions = {name for part in baseline for _, name in part.totals}
        observer = f"{__package__}.recorder:Recorder"
        watching.save(spool, observer, dataclasses.asdict(self), functions)

    @classmethod
    def load(cls, settings: dict[str, Any]) -> Task:
        limits, tolerance = Limits(**settings["limits"]), Tolerance(*settings["tolerance"])
        return dataclasses.replace(cls(**settings), limits=limits, tolerance=tolerance)

    @property
    def in_first_process(self) -> bool:
        return self.pid == (os.getppid() if self.launched else os.getpid())
