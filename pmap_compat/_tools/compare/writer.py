"""Read the values of a sampled call, call its function again if need be, and journal it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from pmap_compat._observers import Map
from pmap_compat._tools.compare import environment
from pmap_compat._tools.compare.capture import capture, capture_arguments, is_lost, walk
from pmap_compat._tools.compare.file_format import Encoder
from pmap_compat._tools.compare.model import LOST, FunctionKey, Nodes, SampledCall
from pmap_compat._tools.compare.rerun import CannotRerun, Rerunner, replayed
from pmap_compat._tools.compare.selection import Partners, Subject, Turn
from pmap_compat._tools.compare.task import NOTE, Task, journal_entry
from pmap_compat._tools.files import short_path
from pmap_compat._tools.trace import outer_calls
from pmap_compat._tools.trace.spool import Journal, Tally


@dataclass(slots=True)
class Invocation:
    """A call that has values: of a map, or of a transformation that may hold maps."""

    map: Map
    proceed: Callable[..., Any]
    args: Any
    kwargs: Any
    site: tuple[str, int]


class Counted(NamedTuple):
    """An invocation's place in the run, under the name of one function."""

    key: FunctionKey
    subject: Subject
    turn: Turn
    ordered: bool
    began: int


@dataclass
class Pending:
    """A call that is being read."""

    counted: Counted
    invocation: Invocation
    call: SampledCall
    partners: list[int] = field(default_factory=list)  # the recorded calls to check it against
    like: SampledCall | None = None  # the recorded call whose form its values take
    kept: dict[str, np.ndarray] = field(default_factory=dict)
    unreadable: Exception | None = None  # why the inputs could not be read


class Writer:
    def __init__(self, task: Task, partners: Partners, journal: Journal, tally: Tally) -> None:
        self._task, self._partners, self._journal, self._tally = task, partners, journal, tally
        self._encoder, self._lock = Encoder(journal.attach), threading.Lock()
        self._latest: dict[Hashable, tuple[SampledCall, environment.Environment]] = {}  # by series
        self._failed: set[Hashable] = set()  # the series in which a call has differed
        self._short_path = functools.cache(lambda file: short_path(file, task.directory))

    def begin(
        self,
        counted: Counted,
        invocation: Invocation,
        sources: Callable[[], dict[int, str]],
        may_replay: bool,
    ) -> Pending | None:
        """Read the inputs of a call, unless it is neither sampled nor one of the baseline's."""
        key, terms = counted.key, self._task.terms
        partners = self._partners.by_number(key, counted.turn, counted.subject.moved)
        is_wanted = counted.turn.is_sampled or bool(partners)
        if not (is_wanted or self._partners.awaits(key)):
            return None
        pending = Pending(counted, invocation, self._described(counted, invocation), partners)
        pending.like = self._partners.template(key, partners, invocation.args, invocation.kwargs)
        try:
            if terms.replay and may_replay:
                self._replay(pending)
            self._read_inputs(pending, sources())
        except Exception as error:  # no fault of ours if the call fails too
            pending.unreadable = error
        claimed = self._partners.claim(key, pending.call.inputs, terms.tolerance)
        if claimed is not None:
            pending.partners = [claimed]
        return pending if is_wanted or claimed is not None else None

    def end(self, pending: Pending, result: Any, failure: str | None) -> None:
        """`failure` is the type of the error, if the call raised one."""
        if failure := failure or wait_for(result):
            self._write(pending, replace(pending.call, inputs=(), error=failure))
        elif pending.unreadable is not None:
            raise pending.unreadable
        else:
            call = self._with_outputs(pending, result)
            self._write(pending, self._repeated(pending, call, call.inputs))

    def write_last(self, counted: Counted, invocation: Invocation, result: Any) -> None:
        """Write a call that ended a while ago. Some of its arrays may since have been donated."""
        if wait_for([x for x in jax.tree.leaves(result) if not is_lost(x)]):
            return
        pending = Pending(counted, invocation, self._described(counted, invocation))
        earlier, setup = self._latest.get(counted.turn.series, (pending.call, None))
        self._read_inputs(pending, None)
        sources = {node.path: node.source for node in earlier.inputs}
        inputs = tuple(replace(x, source=sources.get(x.path)) for x in pending.call.inputs)
        call = replace(self._with_outputs(pending, result), inputs=inputs)
        if setup == environment.current():  # or else the program has left a `with` block of JAX's
            call = self._repeated(pending, call, _refilled(call, earlier, result))
        self._write(pending, call)

    def _described(self, counted: Counted, invocation: Invocation) -> SampledCall:
        subject, turn = counted.subject, counted.turn
        return SampledCall(
            *counted.key,
            turn.number,
            self._place(*subject.definition),
            self._place(*invocation.site),
            through=outer_calls.title(invocation.map) if subject.is_held else None,
            moved=subject.moved,
            overall=turn.overall,
        )

    def _replay(self, pending: Pending) -> None:
        invocation = pending.invocation
        if not pending.counted.ordered:
            self._note(f"replay of {pending.call.function}, whose calls come in no fixed order")
        elif pending.partners:
            recorded = self._partners.calls[pending.call.key][pending.partners[-1]]
            arguments = replayed(invocation.args, invocation.kwargs, recorded.inputs)
            invocation.args, invocation.kwargs = arguments

    def _read_inputs(self, pending: Pending, sources: dict[int, str] | None) -> None:
        inputs = capture_arguments(
            pending.invocation.args,
            pending.invocation.kwargs,
            max_elements=self._task.limits.elements,
            like=pending.like.inputs if pending.like else (),
            moved=pending.call.moved,
            sources=sources,
            kept=pending.kept,
        )
        pending.call = replace(pending.call, inputs=inputs)

    def _with_outputs(self, pending: Pending, result: Any) -> SampledCall:
        like = pending.like.outputs if pending.like else ()
        return replace(pending.call, outputs=self._read_outputs(result, like, pending.call.moved))

    def _read_outputs(self, result: Any, like: Nodes, moved: bool) -> Nodes:
        limit = self._task.limits.elements
        return capture(result, "out", max_elements=limit, like=like, moved=moved)

    def _repeated(self, pending: Pending, call: SampledCall, inputs: Nodes) -> SampledCall:
        """`call`, with what the function gives when it is called again."""
        if not pending.partners and (self._task.baseline or call.has_whole_inputs):
            return call
        invocation = pending.invocation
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
            series, kept = pending.counted.turn.series, pending.kept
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

    def _write(self, pending: Pending, call: SampledCall) -> None:
        setup = environment.current()
        if call.error is None:
            self._latest[pending.counted.turn.series] = call, setup
        with self._lock:
            self._journal.add(journal_entry(call, pending.counted.began, setup, self._encoder))

    def _note(self, text: str) -> None:
        self._tally.add((NOTE, text))

    def _place(self, file: str, line: int) -> str:
        return f"{self._short_path(file)}:{line}"


def wait_for(result: Any) -> str | None:
    """Returns the type of the error, if the computation fails. The program will meet it itself."""
    try:
        jax.block_until_ready(result)
    except Exception as error:
        return type(error).__name__
    return None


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
