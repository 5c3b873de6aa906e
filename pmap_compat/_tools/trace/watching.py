"""How a launcher tells the processes of a run what to do with their pmap calls."""

from __future__ import annotations

import json
import os
import pkgutil
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from pmap_compat._observers import Map, Observer, observing
from pmap_compat._tools.trace.spool import Spool
from pmap_compat._tools.trace.tap import following, tapped


def save(
    spool: Spool, observer: str, settings: dict[str, Any], functions: Iterable[str] = ()
) -> None:
    """`observer` is a `module:callable` that takes the spool and `settings`.

    `functions` names those to be followed once they have left pmap.
    """
    plan = {"observer": observer, "settings": settings, "functions": sorted(functions)}
    (spool.folder / "plan.json").write_text(json.dumps(plan))


def _load(spool: Spool) -> dict[str, Any]:
    return json.loads((spool.folder / "plan.json").read_text())


class LazyObserver:
    """Makes the plan's observer at the first call in each process: it imports NumPy and JAX."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._observers: dict[int, Observer] = {}
        self._lock = threading.Lock()

    def __call__(self, map: Map, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        pid = os.getpid()
        if pid not in self._observers:
            with self._lock, self._spool.guard("start watching"):
                if pid not in self._observers and self._spool.intact:
                    plan = _load(self._spool)
                    start = pkgutil.resolve_name(plan["observer"])
                    self._observers[pid] = start(self._spool, plan["settings"])
        if pid not in self._observers:
            return proceed(*args, **kwargs)
        return self._observers[pid](map, proceed, args, kwargs)


def watch(folder: str, undo: ExitStack) -> None:
    """Carry out the plan in the spool at `folder` on this process's calls."""
    spool = Spool(folder)
    with spool.guard("read the launcher's plan"):
        undo.enter_context(following(_load(spool)["functions"]))
    undo.enter_context(tapped())
    undo.enter_context(observing(LazyObserver(spool)))
