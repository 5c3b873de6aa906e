"""Watch the pmap calls of this process: count them all, and pass the sampled ones to a `Writer`.

Most calls are only counted, and they come when the program's own work has emptied the processor's
caches. So nothing is worked out for a call until it is known to be needed.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import multiprocessing
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from pmap_compat._observers import Map, caller
from pmap_compat._tools.compare.folder import Folder
from pmap_compat._tools.compare.selection import Partners, Sampler, Subject
from pmap_compat._tools.compare.task import MAPPED, MOVED, TRACED, Task
from pmap_compat._tools.compare.writer import Counted, Invocation, Pending, Writer, wait_for
from pmap_compat._tools.trace import outer_calls
from pmap_compat._tools.trace.spool import Journal, Spool, Tally
from pmap_compat._tools.trace.top_level import TopLevel

# Before JAX 0.12, a loop that runs 32 calls ahead of a collective can deadlock the CPU runtime.
_MOST_CALLS_AHEAD = 16


@dataclass(slots=True)
class _Open:
    """An invocation that has begun, and the calls that it counts as."""

    invocation: Invocation
    names: list[str]
    sampled: list[Pending]
    unsampled: list[Counted]  # each may yet be the last of its map


class _Snapshot:
    """A pytree as it is now. The program may go on to change its containers and NumPy arrays."""

    __slots__ = "_leaves", "_structure"

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree_util.tree_flatten(tree)
        self._leaves = [x.copy() if type(x) is np.ndarray else x for x in leaves]

    def tree(self) -> Any:
        return self._structure.unflatten(self._leaves)


class _Latest(NamedTuple):
    """The latest call of a map, if it was not sampled."""

    counted: Counted
    invocation: Invocation  # without its arguments
    values: _Snapshot  # of (args, kwargs, result)


class _Thread(TopLevel):
    open: _Open | None = None


class Recorder:
    def __init__(self, spool: Spool, settings: dict[str, Any]) -> None:
        self._spool, self._guard = spool, spool.guard("record a call")
        self._task = task = Task.load(settings)
        parts = Folder(task.baseline[0]).load(task.baseline[1]) if task.baseline else []
        self._partners = Partners(parts, task.directory)
        self._sampler = Sampler(task.limits, late_calls=not task.baseline)
        self._counts_outer_calls = all(part.has_outer_calls for part in parts)
        self._tally = Tally(spool)
        self._writer = Writer(task, self._partners, Journal(spool), self._tally)
        self._thread = _Thread()
        self._results: dict[str, list[weakref.ref[Any]]] = {}  # the latest, by function
        self._latest: dict[Hashable, _Latest] = {}  # by series
        self._pid, self._ended = os.getpid(), itertools.count(1)
        atexit.register(self.finish)  # after JAX's own handler, so that it runs before that

    def __call__(self, map: Map, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        thread = self._thread
        if thread.inside_call:
            return proceed(*args, **kwargs)
        outer, own = thread.open, None
        is_opaque = only_traces = outer_calls.only_traces(map)
        with self._guard:
            subjects = [] if only_traces else self._partners.subjects(map, args, kwargs)
            is_opaque = only_traces or bool(subjects and not subjects[0].is_held)
            if thread.is_traced():
                self._join(outer, subjects)
            elif not only_traces:
                own = _Open(Invocation(map, proceed, args, kwargs, caller()), [], [], [])
                for subject in subjects:
                    self._begin(own, subject, may_replay=True)
                args, kwargs = own.invocation.args, own.invocation.kwargs
        result, failure = None, None
        thread.open, thread.inside_call = own or outer, is_opaque
        try:
            result = proceed(*args, **kwargs)
            return result
        except BaseException as error:
            failure = type(error).__name__
            raise
        finally:
            thread.open, thread.inside_call = outer, False
            if own is not None and own.names:
                with self._guard, thread:
                    self._end(own, result, failure)

    def finish(self) -> None:
        """Store the last call of each map, now that it is known."""
        atexit.unregister(self.finish)
        while self._latest and self._pid == os.getpid():
            counted, invocation, values = self._latest.popitem()[1]
            with self._spool.guard("record the last call"), self._thread:
                args, kwargs, result = values.tree()
                invocation = replace(invocation, args=args, kwargs=kwargs)
                self._writer.write_last(counted, invocation, result)

    def _join(self, outer: _Open | None, subjects: list[Subject]) -> None:
        """A map that is being traced has no values, so the outer call stands for it."""
        for subject in subjects:
            if outer is not None:
                with jax.core.eval_context(), self._thread:
                    self._begin(outer, subject._replace(is_held=True), may_replay=False)
            elif not subject.moved:
                self._tally.add((TRACED, subject.name))

    def _begin(self, own: _Open, subject: Subject, may_replay: bool) -> None:
        """Count the call. If it is to be stored, read its inputs now: it may donate them."""
        name, moved = subject.name, subject.moved
        if name in own.names or (subject.is_held and not self._counts_outer_calls):
            return
        own.names.append(name)
        key, ordered = (jax.process_index(), name), _is_ordered()
        self._tally.add((MOVED if moved else MAPPED, *key, ordered))
        turn = self._sampler.admit(key, own.invocation.map, moved, ordered)
        self._latest.pop(turn.series, None)
        counted = Counted(key, subject, turn, ordered, time.time_ns())
        if not (turn.is_sampled or self._task.baseline):
            own.unsampled.append(counted)
        elif pending := self._writer.begin(counted, own.invocation, self._sources, may_replay):
            own.sampled.append(pending)

    def _sources(self) -> dict[int, str]:
        return {
            id(leaf): f"{name}:{number}"
            for name, references in list(self._results.items())
            for number, reference in enumerate(references)
            if (leaf := reference()) is not None
        }

    def _end(self, own: _Open, result: Any, failure: str | None) -> None:
        invocation = own.invocation
        if failure is None:
            if next(self._ended) % _MOST_CALLS_AHEAD == 0:
                wait_for(result)
            with contextlib.suppress(TypeError):  # a Python number, which no map returns
                references = list(map(weakref.ref, jax.tree_util.tree_leaves(result)))
                self._results.update(dict.fromkeys(own.names, references))
        for pending in own.sampled:
            self._writer.end(pending, result, failure)
        if failure is None and own.unsampled:
            values = _Snapshot((invocation.args, invocation.kwargs, result))
            invocation.args = invocation.kwargs = None
            for counted in own.unsampled:
                self._latest[counted.turn.series] = _Latest(counted, invocation, values)


def _is_ordered() -> bool:
    """Whether calls from here come in the same order in every run, as those of a pool do not."""
    is_worker = multiprocessing.parent_process() is not None and jax.process_count() == 1
    return threading.current_thread() is threading.main_thread() and not is_worker
