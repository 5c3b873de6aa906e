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
import jax.extend.core
import numpy as np

from pmap_compat._tools.baseline.capture import capture
from pmap_compat._tools.baseline.journal import Journal
from pmap_compat._tools.baseline.model import Call, Node
from pmap_compat._tools.baseline.plan import Plan
from pmap_compat._tools.baseline.selection import Selection
from pmap_compat._tools.baseline.tap import Origin, caller
from pmap_compat._tools.files import short_path
from pmap_compat._tools.spool import Spool

_NUMERIC_OPTIONS = (
    "jax_enable_x64",
    "jax_threefry_partitionable",
    "jax_default_prng_impl",
    "jax_random_seed_offset",
    "jax_default_matmul_precision",
    "jax_disable_jit",
)


class _Nesting(threading.local):
    inside_call = False


class _Pending(NamedTuple):
    call: Call
    began: int
    unreadable: Exception | None  # why the inputs could not be read


class Recorder:
    def __init__(self, spool: Spool, plan: Plan, *, first_process: bool) -> None:
        self._spool = spool
        self._plan = plan
        self._first_process = first_process
        self._selection = Selection(plan)
        self._journal = Journal(spool)
        self._nesting = _Nesting()
        with jax.core.eval_context():
            self._untraced = _trace_state()

    def observe(self, origin: Origin, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._nesting.inside_call:
            return function(*args, **kwargs)
        task, pending = f"record a call of {origin.function}", None
        with self._spool.guard(task):
            pending = self._begin(origin, args, kwargs)
        result, failure = None, None
        self._nesting.inside_call = True
        try:
            result = function(*args, **kwargs)
            return result
        except BaseException as error:
            failure = type(error).__name__
            raise
        finally:
            self._nesting.inside_call = False
            if pending is not None:
                with self._spool.guard(task):
                    self._finish(pending, result, failure or _late_failure(result))

    def _begin(self, origin: Origin, args: Any, kwargs: Any) -> _Pending | None:
        """Count the call. If it is to be stored, read its inputs now: it may donate them."""
        if _trace_state() != self._untraced:
            self._journal.count_traced(origin.function)
            return None
        key = jax.process_index(), origin.function
        ordered = threading.current_thread() is threading.main_thread() and (
            self._first_process or jax.process_count() > 1
        )
        self._journal.count(key, ordered)
        number, wanted = self._selection.admit(key, (origin, ordered))
        if not wanted and not self._selection.awaits(key):
            return None
        began = time.time_ns()
        call = Call(*key, number, self._place(*origin.definition), self._place(*caller()), (), ())
        try:
            inputs = self._capture(args, "args", True) + self._capture(kwargs, "kwargs", True)
        except Exception as error:  # no fault of ours if the call fails too, as on a deleted array
            return _Pending(call, began, error)
        if self._selection.claim(key, inputs) or wanted:
            return _Pending(replace(call, inputs=inputs), began, None)
        return None

    def _finish(self, pending: _Pending, result: Any, failure: str | None) -> None:
        if failure is not None:
            call = replace(pending.call, inputs=(), error=failure)
        elif pending.unreadable is not None:
            raise pending.unreadable
        else:
            call = replace(pending.call, outputs=self._capture(result, "out", False))
        self._journal.store(call, pending.began, _environment())

    def _capture(self, tree: Any, root: str, as_arguments: bool) -> tuple[Node, ...]:
        limit = self._plan.limits.elements
        return capture(tree, root, max_elements=limit, as_arguments=as_arguments)

    def _place(self, file: str, line: int) -> str:
        return f"{short_path(file, self._plan.directory)}:{line}"


def _trace_state() -> object:
    home: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
    return home.get_opaque_trace_state(None)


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
