"""Watch the pmap calls of this process: count them all, and pass the sampled ones to a `Writer`.

A call comes when the program's own work has emptied the processor's caches, so each line here costs
many times what it would in a loop. What can wait is done after the launch, while devices compute.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from pmap_compat._observers import Map, caller
from pmap_compat._tools.compare.abridging import is_small
from pmap_compat._tools.compare.folder import Folder
from pmap_compat._tools.compare.selection import Partners, Sampler, Series, Subject, Turn
from pmap_compat._tools.compare.task import MAPPED, MOVED, TRACED, Task
from pmap_compat._tools.compare.writer import Invocation, Pending, Writer, wait_for
from pmap_compat._tools.trace import outer_calls
from pmap_compat._tools.trace.spool import Journal, Spool, Tally
from pmap_compat._tools.trace.top_level import TopLevel

# Before JAX 0.12, a loop that runs 32 calls ahead of a collective can deadlock the CPU runtime.
_MOST_CALLS_AHEAD = 16
_FAILED = object()


@dataclass
class _Underway:
    """An invocation that has begun, and the calls that it counts as."""

    invocation: Invocation
    turns: dict[str, Turn] = field(default_factory=dict)  # by function
    pending: list[Pending] = field(default_factory=list)


class _MaybeLast:
    """An invocation that was not sampled, but may yet be the last of its map.

    It holds copies, since the program may go on to change its containers and NumPy arrays.
    """

    __slots__ = "_leaves", "_origin", "_structure"

    def __init__(
        self, map: Map, proceed: Callable[..., Any], site: tuple[str, int], values: Any
    ) -> None:
        """`values` are its result, its `args` and its `kwargs`."""
        self._origin = map, proceed, site
        leaves, self._structure = jax.tree_util.tree_flatten(values)
        self._leaves = [x.copy() if type(x) is np.ndarray else x for x in leaves]

    def result_leaves(self) -> list[Any]:
        return self._leaves[: self._structure.children()[0].num_leaves]

    def restored(self) -> tuple[Invocation, Any]:
        map, proceed, site = self._origin
        result, args, kwargs = self._structure.unflatten(self._leaves)
        return Invocation(map, proceed, args, kwargs, site), result


class _Thread(TopLevel):
    def __init__(self) -> None:
        super().__init__()
        self.underway: _Underway | None = None
        # The latest sampled turn of each map whose next calls may take the short way.
        self.familiar: weakref.WeakKeyDictionary[Map, Turn] = weakref.WeakKeyDictionary()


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
        self._results: dict[str, Callable[[], list[Any]]] = {}  # the latest leaves, by function
        self._latest: dict[Series, tuple[Turn, _MaybeLast]] = {}
        self._pid, self._ended = os.getpid(), itertools.count(1)
        atexit.register(self.finish)  # after JAX's own handler, so that it runs before that

    def __call__(self, map: Map, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        thread = self._thread
        if thread.inside_call:
            return proceed(*args, **kwargs)
        earlier = thread.familiar.get(map)
        if earlier is None or earlier.series.is_due or thread.is_traced():
            return self._watch(map, proceed, args, kwargs)
        # The short way, for a call that is only counted. It records just what `_watch` would.
        result = _FAILED
        with thread:
            try:
                result = proceed(*args, **kwargs)
                return result
            finally:
                with self._guard:
                    turn = self._sampler.admit(earlier.subject, earlier.series)
                    self._count(turn)
                    if result is _FAILED:
                        self._latest.pop(turn.series, None)
                    else:
                        kept = _MaybeLast(map, proceed, caller(), (result, args, kwargs))
                        self._latest[turn.series] = turn, kept
                        self._results[turn.subject.name] = kept.result_leaves
                        self._pace(result)

    def finish(self) -> None:
        """Store the last call of each map, now that it is known."""
        atexit.unregister(self.finish)
        self._results.clear()
        while self._latest and self._pid == os.getpid():
            turn, kept = self._latest.popitem()[1]
            with self._spool.guard("record the last call"), self._thread:
                self._writer.write_last(turn, *kept.restored())

    def _watch(self, map: Map, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        thread = self._thread
        outer, own = thread.underway, None
        is_opaque = only_traces = outer_calls.only_traces(map)
        with self._guard:
            subjects = [] if only_traces else self._partners.subjects(map, args, kwargs)
            is_opaque = only_traces or any(not subject.is_held for subject in subjects)
            if thread.is_traced():
                self._join(outer, subjects)
            elif not only_traces:
                own = _Underway(Invocation(map, proceed, args, kwargs, caller()))
                for subject in subjects:
                    self._begin(own, subject, may_replay=True)
                args, kwargs = own.invocation.args, own.invocation.kwargs
        result, failure = None, None
        thread.underway, thread.inside_call = own or outer, is_opaque
        try:
            result = proceed(*args, **kwargs)
            return result
        except BaseException as error:
            failure = type(error).__name__
            raise
        finally:
            thread.underway, thread.inside_call = outer, False
            if own is not None and own.turns:
                with self._guard, thread:
                    self._end(own, result, failure)

    def _join(self, outer: _Underway | None, subjects: list[Subject]) -> None:
        """A map that is being traced has no values, so the outer call stands for it."""
        for subject in subjects:
            if outer is not None:
                with jax.core.eval_context(), self._thread:
                    self._begin(outer, subject._replace(is_held=True), may_replay=False)
            elif not subject.moved:
                self._tally.add((TRACED, subject.name))

    def _begin(self, own: _Underway, subject: Subject, may_replay: bool) -> None:
        """Number the call. If it is to be stored, read its inputs now: it may donate them."""
        if subject.name in own.turns or (subject.is_held and not self._counts_outer_calls):
            return
        series = self._sampler.series_of(subject, own.invocation.map)
        own.turns[subject.name] = turn = self._sampler.admit(subject, series)
        self._latest.pop(series, None)  # The call may need its memory.
        if turn.is_sampled or self._task.baseline:
            pending = self._writer.begin(turn, own.invocation, self._sources, may_replay)
            if pending is not None:
                own.pending.append(pending)

    def _sources(self) -> dict[int, str]:
        return {
            id(leaf): f"{name}:{number}"
            for name, leaves in list(self._results.items())
            for number, leaf in enumerate(leaves())
            if leaf is not None
        }

    def _end(self, own: _Underway, result: Any, failure: str | None) -> None:
        for turn in own.turns.values():
            self._count(turn)
        if failure is None:
            self._pace(result)
            with contextlib.suppress(TypeError):  # a Python number, which no map returns
                self._results.update(dict.fromkeys(own.turns, _weak_leaves(result)))
            if not self._task.baseline:
                self._remember(own, result)
        for pending in own.pending:
            self._writer.end(pending, result, failure)

    def _remember(self, own: _Underway, result: Any) -> None:
        invocation, kept = own.invocation, None
        values = result, invocation.args, invocation.kwargs
        for turn in own.turns.values():
            if not turn.is_sampled:
                kept = kept or _MaybeLast(
                    invocation.map, invocation.proceed, invocation.site, values
                )
                self._latest[turn.series] = turn, kept
            elif _has_short_way(turn, values):
                self._thread.familiar[invocation.map] = turn
            else:
                self._thread.familiar.pop(invocation.map, None)

    def _count(self, turn: Turn) -> None:
        series = turn.series
        self._tally.add((MOVED if turn.subject.moved else MAPPED, *series.key, series.ordered))

    def _pace(self, result: Any) -> None:
        if next(self._ended) % _MOST_CALLS_AHEAD == 0:
            wait_for(result)


def _has_short_way(turn: Turn, values: Any) -> bool:
    """That way holds the `values` of one call until the next has been launched. It needs to know
    which turn comes next, too, as only the one thread of an ordered series does."""
    return turn.series.ordered and not turn.subject.is_held and is_small(values)


def _weak_leaves(tree: Any) -> Callable[[], list[Any]]:
    references = list(map(weakref.ref, jax.tree_util.tree_leaves(tree)))
    return lambda: [reference() for reference in references]
