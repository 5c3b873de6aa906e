"""Watch the pmap calls of this process and write the chosen ones to its journal."""

from __future__ import annotations

import os
import platform
import re
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from pmap_compat._observers import Map, caller
from pmap_compat._tools.compare.capture import capture
from pmap_compat._tools.compare.journal import Journal
from pmap_compat._tools.compare.model import Call, Node
from pmap_compat._tools.compare.replay import replayed
from pmap_compat._tools.compare.selection import Selection
from pmap_compat._tools.compare.task import Task
from pmap_compat._tools.files import short_path
from pmap_compat._tools.trace.identity import identify
from pmap_compat._tools.trace.spool import Spool
from pmap_compat._tools.trace.tap import has_moved
from pmap_compat._tools.trace.top_level import TopLevel

_NUMERIC_OPTIONS = (
    "jax_enable_x64",
    "jax_threefry_partitionable",
    "jax_default_prng_impl",
    "jax_random_seed_offset",
    "jax_default_matmul_precision",
    "jax_disable_jit",
)


class _Pending(NamedTuple):
    call: Call
    began: int
    arguments: tuple[Any, Any]  # to make the call with
    partner: Call | None  # the recorded call whose layout its values are to take
    unreadable: Exception | None = None  # why the inputs could not be read


class Recorder:
    def __init__(self, spool: Spool, settings: dict[str, Any]) -> None:
        self._spool = spool
        self._task = Task.load(settings)
        self._selection = Selection(self._task)
        self._journal = Journal(spool)
        self._top_level = TopLevel()

    def __call__(self, map: Map, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._top_level.inside_call:
            return proceed(*args, **kwargs)
        task, name, pending = f"record a call of {identify(map.fun).name}", None, None
        with self._spool.guard(task):
            name = self._selection.name_for(map, args, kwargs)
            pending = None if name is None else self._begin(map, name, args, kwargs)
        if name is None:
            return proceed(*args, **kwargs)
        if pending is not None:
            args, kwargs = pending.arguments
        result, failure = None, None
        try:
            with self._top_level.call():
                result = proceed(*args, **kwargs)
            return result
        except BaseException as error:
            failure = type(error).__name__
            raise
        finally:
            if pending is not None:
                with self._spool.guard(task):
                    self._finish(pending, result, failure or _late_failure(result))

    def _begin(self, map: Map, name: str, args: Any, kwargs: Any) -> _Pending | None:
        """Count the call. If it is to be stored, read its inputs now: it may donate them."""
        if self._top_level.is_traced():
            self._journal.count_traced(name)
            return None
        key, moved = (jax.process_index(), name), has_moved(map)
        ordered = threading.current_thread() is threading.main_thread() and (
            self._task.in_first_process or jax.process_count() > 1
        )
        self._journal.count(key, ordered, moved)
        number, overall, wanted = self._selection.admit(key, map, ordered)
        if not wanted and not self._selection.awaits(key):
            return None
        places = self._place(*identify(map.fun)[1:]), self._place(*caller())
        call = Call(*key, number, *places, (), (), moved=moved, overall=overall)
        began = time.time_ns()
        partner = self._selection.partner(call, args, kwargs) if moved else None
        try:
            if self._task.replay:
                args, kwargs = self._replay(call, ordered, args, kwargs)
            inputs = self._capture(args, "args", partner) + self._capture(kwargs, "kwargs", partner)
        except Exception as error:  # no fault of ours if the call fails too, as on a deleted array
            return _Pending(call, began, (args, kwargs), partner, error)
        if self._selection.claim(key, inputs) or wanted:
            return _Pending(replace(call, inputs=inputs), began, (args, kwargs), partner)
        return None

    def _replay(self, call: Call, ordered: bool, args: Any, kwargs: Any) -> tuple[Any, Any]:
        recorded = self._selection.same_call(call)
        if not ordered:
            self._journal.note(f"replay of {call.function}, whose calls come in no fixed order")
        elif recorded is not None:
            self._journal.note("the code between calls, since each was given its recorded inputs")
            return replayed(args, kwargs, recorded, self._journal.note)
        return args, kwargs

    def _finish(self, pending: _Pending, result: Any, failure: str | None) -> None:
        if failure is not None:
            call = replace(pending.call, inputs=(), error=failure)
        elif pending.unreadable is not None:
            raise pending.unreadable
        else:
            call = replace(pending.call, outputs=self._capture(result, "out", pending.partner))
        self._journal.store(call, pending.began, _environment())

    def _capture(self, tree: Any, root: str, partner: Call | None) -> tuple[Node, ...]:
        return capture(
            tree,
            root,
            max_elements=self._task.limits.elements,
            as_arguments=root != "out",
            shapes=partner.shapes if partner else None,
        )

    def _place(self, file: str, line: int) -> str:
        return f"{short_path(file, self._task.directory)}:{line}"


def _late_failure(result: Any) -> str | None:
    """The failure of a computation that was dispatched well. The program will meet it itself."""
    try:
        jax.block_until_ready(result)
    except Exception as error:
        return type(error).__name__
    return None


def _environment() -> dict[str, Any]:
    """What may move numbers from one run to the next."""
    flags = re.sub(r"--xla_force_host_platform_device_count=\d+", "", os.getenv("XLA_FLAGS", ""))
    options = jax.config.values
    return {
        "jax": jax.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "machine": platform.machine(),
        "device kind": jax.local_devices()[0].device_kind,
        "device count": jax.device_count(),
        "process count": jax.process_count(),
        "XLA_FLAGS": " ".join(flags.split()),
    } | {name: str(options.get(name)) for name in _NUMERIC_OPTIONS}
