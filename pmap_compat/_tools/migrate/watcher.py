"""The part of `migrate` that lives in the program's processes. Importing it imports no jax.

In both runs it notes what the program prints and what each map returns. In the first it also
follows the arrays through the project's code, and reads the trace of each map.
"""

from __future__ import annotations

import ast
import functools
import json
import os
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from types import CodeType
from typing import Any

from pmap_compat._import_hook import after_import
from pmap_compat._observers import Observer
from pmap_compat._older.behaviours import SWITCHED_ON
from pmap_compat._tools.trace import effects, probes, tap
from pmap_compat._tools.trace.flow import FlowListener
from pmap_compat._tools.trace.identity import identify
from pmap_compat._tools.trace.spool import Journal, Spool

_processes: list[Process] = []


def start(spool: Spool, settings: dict[str, Any], undo: ExitStack) -> None:
    _processes.append(Process(spool, settings, undo))


def observer(spool: Spool, settings: dict[str, Any]) -> Observer:
    from pmap_compat._tools.migrate.call_observer import CallObserver

    _processes[-1].calls = calls = CallObserver(_processes[-1])
    return calls


class Process:
    def __init__(self, spool: Spool, settings: dict[str, Any], undo: ExitStack) -> None:
        self.spool, self.settings = spool, settings
        self.flow = FlowListener() if settings["follows_flow"] else None
        self.calls: Any = None
        self.lock = threading.RLock()
        self._journals: dict[int, Journal] = {}
        self._offsets: dict[str, int] = {}
        self._nodes = 0
        self._root, self._copy = (settings[key] + os.sep for key in ("root", "copy"))
        self._sources = frozenset(settings["sources"])
        self._started = time.time()

        sys.path[:] = map(self._in_copy, sys.path)  # as after `pip install -e .`
        probes.load_with(self._compile)
        effects.copy_output(functools.partial(self.add, "printed"), self._copy)
        effects.fix_chance()
        effects.guard_files(
            (self._copy, f"{spool.folder}{os.sep}"),
            lambda: spool.new_file(".backup"),
            lambda path, backup: self.add("changed", path, backup, time.time_ns()),
        )
        earlier = json.loads(Path(settings["clocks"]).read_text()).get(repr(sys.argv), {})
        readings = effects.fix_clocks(self._copy, earlier)
        self._finish = functools.partial(self._hand_over, repr(sys.argv), readings)
        undo.callback(self._finish)
        if self.flow:
            vars(sys.modules["builtins"])[probes.LISTENER] = self.flow
        if helper := settings["helper"]:
            after_import(helper, lambda: _observe_sharded(sys.modules[helper]))
        if functions := settings["jitted"]:
            after_import("jax", lambda: self._observe_jit(functions))

    def journal(self) -> Journal:
        if os.getpid() not in self._journals:
            self._journals[os.getpid()] = Journal(self.spool)
        return self._journals[os.getpid()]

    def add(self, kind: str, *fields: Any) -> None:
        with self.lock, self.spool.guard("hand over what the program did"):
            self.journal().add([kind, [self._started, os.getpid()], *fields])

    def _in_copy(self, path: str) -> str:
        is_ours = os.path.isabs(path) and f"{path}{os.sep}".startswith(self._root)
        is_installed = "site-packages" in path or path.startswith(sys.prefix + os.sep)
        return self._copy + path[len(self._root) :] if is_ours and not is_installed else path

    def _compile(self, module: str, path: str) -> CodeType | None:
        path = self._in_copy(os.path.abspath(path))
        name = Path(path.removeprefix(self._copy)).as_posix()
        if name not in self._sources:
            return None
        self.add("loaded", name, module)
        data = Path(path).read_bytes()
        if self.flow is None or b"numba" in data:  # Numba would have to compile the probes.
            return compile(data, path, "exec", dont_inherit=True)
        with self.lock:
            tree = ast.parse(data, path)
            if name not in self._offsets:
                self._offsets[name] = self._nodes
                self._nodes += sum(1 for _ in ast.walk(tree))
            self.flow.modules.update((module, "__main__"))
            return probes.with_probes(tree, path, self._offsets[name])

    def _observe_jit(self, functions: list[str]) -> None:
        jax: Any = sys.modules["jax"]
        stock, observed = jax.jit, tap.observed(jax.jit)

        @functools.wraps(stock)
        def jit(*args: Any, **kwargs: Any) -> Any:
            is_ours = sys._getframe(1).f_code.co_filename.startswith(self._copy)
            has_moved = is_ours and args and identify(args[0]).name in functions
            return (observed if has_moved else stock)(*args, **kwargs)

        jax.jit = jit

    def leave(self) -> None:
        """End the process at once, whatever its threads are doing."""
        self._finish()
        os._exit(0)

    def _hand_over(self, program: str, readings: dict[str, list[float]]) -> None:
        self.add("clocks", program, readings)
        if self.flow:
            with self.spool.guard("hand over what was seen"):
                facts = {**self.flow.facts(), "files": self._offsets, "maps": [], "devices": 0}
                values = getattr(getattr(sys.modules.get("jax"), "config", None), "values", {})
                facts["old_defaults"] = [name for name in SWITCHED_ON if values.get(name) is False]
                facts["old_helpers"] = _flax_helpers_that_need_old_jax()
                self.add("facts", facts | (self.calls.facts() if self.calls else {}))


def _flax_helpers_that_need_old_jax() -> list[str]:
    module = sys.modules.get("flax.jax_utils")
    calls = {"replicate": "device_put_replicated", "prefetch_to_device": "device_put_sharded"}
    source = Path(module.__file__ or "").read_text(encoding="utf-8") if module else ""
    return [f"flax.jax_utils.{name}" for name, call in calls.items() if f"jax.{call}(" in source]


def _observe_sharded(helper: Any) -> None:
    if hasattr(helper, "sharded"):
        helper.sharded = tap.observed(helper.sharded)
