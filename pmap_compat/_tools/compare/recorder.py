"""Watch the pmap calls of this process, and write the sampled ones to its journal."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import multiprocessing
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from pmap_compat._observers import Map, caller
from pmap_compat._tools.compare import environment
from pmap_compat._tools.compare.capture import capture, capture_arguments, is_lost, walk
from pmap_compat._tools.compare.file_format import Encoder
from pmap_compat._tools.compare.folder import Folder
from pmap_compat._tools.compare.model import LOST, Nodes, SampledCall
from pmap_compat._tools.compare.rerun import CannotRerun, Rerunner, replayed
from pmap_compat._tools.compare.selection import Partners, Sampler, Subject, Turn
from pmap_compat._tools.compare.task import MAPPED, MOVED, NOTE, TRACED, Task, journal_entry
from pmap_compat._tools.files import short_path
from pmap_compat._tools.trace import outer_calls
from pmap_compat._tools.trace.spool import Journal, Spool, Tally
from pmap_compat._tools.trace.top_level import TopLevel

# Before JAX 0.12, a loop that runs 32 calls ahead of a collective can deadlock the CPU runtime.
_MOST_CALLS_AHEAD = 16


@dataclass
class _Pending:
    """A call that has begun, under the name of one function."""

    call: SampledCall
    turn: Turn
    began: int
    like: SampledCall | None = None  # the recorded call whose form its values take
    partners: list[int] = field(default_factory=list)  # the recorded calls to check it against
    kept: dict[str, np.ndarray] = field(default_factory=dict)
    unreadable: Exception | None = None  # why the inputs could not be read


@dataclass
class _Invocation:
    """A call that has values: of a map, or of a transformation that may hold maps."""

    map: Map
    proceed: Callable[..., Any]
    args: Any
    kwargs: Any
    site: tuple[str, int] = field(default_factory=caller)
    names: set[str] = field(default_factory=set)  # under which it has been counted
    sampled: list[_Pending] = field(default_factory=list)
    unsampled: list[_Pending] = field(default_factory=list)  # each may yet be the last of its map


class _Latest(NamedTuple):
    """The latest call of a map, if it was not sampled."""

    pending: _Pending
    invocation: _Invocation
    result: Any


class Recorder:
    def __init__(self, spool: Spool, settings: dict[str, Any]) -> None:
        self._spool = spool
        self._task = task = Task.load(settings)
        parts = Folder(task.baseline[0]).load(task.baseline[1]) if task.baseline else []
        self._partners = Partners(parts, task.directory)
        self._sampler = Sampler(task.limits, late_calls=not task.baseline)
        self._counts_outer_calls = all(part.has_outer_calls for part in parts)
        self._tally, self._journal = Tally(spool), Journal(spool)
        self._encoder, self._lock = Encoder(self._journal.attach), threading.Lock()
        self._top_level, self._thread = TopLevel(), threading.local()
        self._results: dict[str, list[weakref.ref[Any]]] = {}  # the latest, by function
        self._latest: dict[Hashable, _Latest] = {}  # by series
        self._sampled: dict[Hashable, tuple[SampledCall, dict[str, Any]]] = {}  # likewise
        self._failed: set[Hashable] = set()  # the series in which a call has differed
        self._short_path = functools.cache(lambda file: short_path(file, task.directory))
        self._pid, self._ended = os.getpid(), itertools.count(1)
        atexit.register(self.finish)  # after JAX's own handler, so that it runs before that

    def __call__(self, map: Map, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._top_level.inside_call:
            return proceed(*args, **kwargs)
        outer: _Invocation | None = getattr(self._thread, "invocation", None)
        invocation, is_opaque = None, outer_calls.only_traces(map)
        with self._spool.guard("record a call"):
            subjects = [] if is_opaque else self._partners.subjects(map, args, kwargs)
            is_opaque = is_opaque or any(not subject.is_held for subject in subjects)
            if self._top_level.is_traced():
                self._join(outer, subjects)
            elif not outer_calls.only_traces(map):
                invocation = _Invocation(map, proceed, args, kwargs)
                for subject in subjects:
                    self._begin(invocation, subject, may_replay=True)
                args, kwargs = invocation.args, invocation.kwargs
        result, failure = None, None
        self._thread.invocation = invocation or outer
        try:
            with self._top_level.call() if is_opaque else contextlib.nullcontext():
                result = proceed(*args, **kwargs)
            return result
        except BaseException as error:
            failure = type(error).__name__
            raise
        finally:
            self._thread.invocation = outer
            if invocation is not None and invocation.names:
                with self._spool.guard("record a call"), self._top_level.call():
                    self._end(invocation, result, failure)

    def finish(self) -> None:
        """Store the last call of each map, now that it is known."""
        atexit.unregister(self.finish)
        while self._latest and self._pid == os.getpid():
            pending, invocation, result = self._latest.popitem()[1]
            with self._spool.guard("record the last call"), self._top_level.call():
                self._store_last(pending, invocation, result)

    def _join(self, outer: _Invocation | None, subjects: list[Subject]) -> None:
        """A map that is being traced has no values, so the outer call stands for it."""
        for subject in subjects:
            if outer is not None:
                with jax.core.eval_context(), self._top_level.call():
                    self._begin(outer, subject._replace(is_held=True), may_replay=False)
            elif not subject.moved:
                self._tally.add((TRACED, subject.name))

    def _begin(self, invocation: _Invocation, subject: Subject, may_replay: bool) -> None:
        """Count the call. If it is to be stored, read its inputs now: it may donate them."""
        name, moved = subject.name, subject.moved
        if name in invocation.names or (subject.is_held and not self._counts_outer_calls):
            return
        invocation.names.add(name)
        key, ordered = (jax.process_index(), name), _is_ordered()
        self._tally.add((MOVED if moved else MAPPED, *key, ordered))
        turn = self._sampler.admit(key, invocation.map, moved, ordered)
        self._latest.pop(turn.series, None)
        partners = self._partners.by_number(key, turn, moved)
        is_wanted = turn.is_sampled or bool(partners)
        if not is_wanted and self._task.baseline and not self._partners.awaits(key):
            return
        places = self._place(*subject.definition), self._place(*invocation.site)
        through = outer_calls.title(invocation.map) if subject.is_held else None
        call = SampledCall(
            *key, turn.number, *places, through=through, moved=moved, overall=turn.overall
        )
        pending = _Pending(call, turn, time.time_ns(), partners=partners)
        if not is_wanted and not self._task.baseline:
            invocation.unsampled.append(pending)
            return
        pending.like = self._partners.template(key, partners, invocation.args, invocation.kwargs)
        try:
            if self._task.terms.replay and may_replay:
                self._replay(invocation, pending, ordered)
            self._read_inputs(pending, invocation, self._sources())
        except Exception as error:  # no fault of ours if the call fails too
            pending.unreadable = error
        claimed = self._partners.claim(key, pending.call.inputs, self._task.terms.tolerance)
        if claimed is not None:
            pending.partners = [claimed]
        if is_wanted or claimed is not None:
            invocation.sampled.append(pending)

    def _replay(self, invocation: _Invocation, pending: _Pending, ordered: bool) -> None:
        if not ordered:
            self._note(f"replay of {pending.call.function}, whose calls come in no fixed order")
        elif pending.partners:
            recorded = self._partners.calls[pending.call.key][pending.partners[-1]]
            arguments = replayed(invocation.args, invocation.kwargs, recorded.inputs)
            invocation.args, invocation.kwargs = arguments

    def _read_inputs(self, pending: _Pending, invocation: _Invocation, sources: Any) -> None:
        inputs = capture_arguments(
            invocation.args,
            invocation.kwargs,
            max_elements=self._task.limits.elements,
            like=pending.like.inputs if pending.like else (),
            moved=pending.call.moved,
            sources=sources,
            kept=pending.kept,
        )
        pending.call = replace(pending.call, inputs=inputs)

    def _sources(self) -> dict[int, str]:
        return {
            id(leaf): f"{name}:{number}"
            for name, references in list(self._results.items())
            for number, reference in enumerate(references)
            if (leaf := reference()) is not None
        }

    def _end(self, invocation: _Invocation, result: Any, failure: str | None) -> None:
        if failure is None:
            if next(self._ended) % _MOST_CALLS_AHEAD == 0:
                _wait_for(result)
            leaves, structure = jax.tree.flatten(result)
            with contextlib.suppress(TypeError):  # a Python number, which no map returns
                references = list(map(weakref.ref, leaves))
                self._results.update(dict.fromkeys(invocation.names, references))
            for pending in invocation.unsampled:
                invocation.args, invocation.kwargs = _copy((invocation.args, invocation.kwargs))
                latest = _Latest(pending, invocation, structure.unflatten(leaves))
                self._latest[pending.turn.series] = latest
        for pending in invocation.sampled:
            if failure := failure or _wait_for(result):
                self._store(pending, replace(pending.call, inputs=(), error=failure))
            elif pending.unreadable is not None:
                raise pending.unreadable
            else:
                call = self._with_outputs(pending, result)
                self._store(pending, self._repeated(pending, invocation, call, call.inputs))

    def _store_last(self, pending: _Pending, invocation: _Invocation, result: Any) -> None:
        earlier, setup = self._sampled.get(pending.turn.series, (pending.call, None))
        alive = [x for x in jax.tree.leaves(result) if not is_lost(x)]
        if _wait_for(alive):
            return
        self._read_inputs(pending, invocation, None)
        sources = {node.path: node.source for node in earlier.inputs}
        inputs = tuple(replace(x, source=sources.get(x.path)) for x in pending.call.inputs)
        call = replace(self._with_outputs(pending, result), inputs=inputs)
        if setup == environment.current():  # or else the program has left a `with` block of JAX's
            call = self._repeated(pending, invocation, call, _refilled(call, earlier, result))
        self._store(pending, call)

    def _with_outputs(self, pending: _Pending, result: Any) -> SampledCall:
        like = pending.like.outputs if pending.like else ()
        return replace(pending.call, outputs=self._read_outputs(result, like, pending.call.moved))

    def _read_outputs(self, result: Any, like: Nodes, moved: bool) -> Nodes:
        limit = self._task.limits.elements
        return capture(result, "out", max_elements=limit, like=like, moved=moved)

    def _repeated(
        self, pending: _Pending, invocation: _Invocation, call: SampledCall, inputs: Nodes
    ) -> SampledCall:
        """`call`, with what the function gives when it is called again."""
        if not pending.partners and (self._task.baseline or call.has_whole_inputs):
            return call
        try:
            rerunner = Rerunner(
                invocation.map,
                invocation.proceed,
                (invocation.args, invocation.kwargs),
                lambda result, like: self._read_outputs(result, like, call.moved),
                in_lockstep=self._partners.is_in_lockstep(call, jax.process_count()),
            )
            if not self._task.baseline:
                return replace(call, stand_ins=rerunner.on_stand_ins(inputs, call.outputs))
            recorded, terms = self._partners.calls[call.key], self._task.terms
            series, kept = pending.turn.series, pending.kept
            checks = [
                rerunner.check(
                    position, recorded[position], call, kept, terms, series in self._failed
                )
                for position in pending.partners
            ]
            if all(check.differs for check in checks):
                self._failed.add(series)
            return replace(call, checks=tuple(checks))
        except CannotRerun as error:
            obstacle = str(error)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0][:200]
            obstacle = f"calling it again raised {type(error).__name__}: {first_line}"
        if not self._task.baseline:
            self._note(f"stand-ins for the large or donated inputs of {call.function}: {obstacle}")
        return replace(call, obstacle=obstacle)

    def _store(self, pending: _Pending, call: SampledCall) -> None:
        setup = environment.current()
        if call.error is None:
            self._sampled[pending.turn.series] = call, setup
        with self._lock:
            self._journal.add(journal_entry(call, pending.began, setup, self._encoder))

    def _note(self, text: str) -> None:
        self._tally.add((NOTE, text))

    def _place(self, file: str, line: int) -> str:
        return f"{self._short_path(file)}:{line}"


def _is_ordered() -> bool:
    """Whether calls from here come in the same order in every run, as those of a pool do not."""
    is_worker = multiprocessing.parent_process() is not None and jax.process_count() == 1
    return threading.current_thread() is threading.main_thread() and not is_worker


def _copy(tree: Any) -> Any:
    """The program may go on to change its containers and NumPy arrays."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([x.copy() if type(x) is np.ndarray else x for x in leaves])


def _refilled(call: SampledCall, earlier: SampledCall, result: Any) -> Nodes:
    """The inputs of a last call, with another value for each that it donated.

    That is the result that the program would have passed next, or else the value in `earlier`.
    """
    outputs = {node.path: node for node in call.outputs if node.array}
    paths = [path for path, _, is_leaf in walk(result, "out") if is_leaf]
    fed_back = {f"{call.function}:{i}": outputs.get(path) for i, path in enumerate(paths)}
    before = {node.path: node for node in earlier.inputs}
    return tuple(
        replace(fed_back.get(x.source or "") or before.get(x.path, x), path=x.path)
        if x.kind == LOST
        else x
        for x in call.inputs
    )


def _wait_for(result: Any) -> str | None:
    """Returns the type of the error, if the computation fails. The program will meet it itself."""
    try:
        jax.block_until_ready(result)
    except Exception as error:
        return type(error).__name__
    return None
