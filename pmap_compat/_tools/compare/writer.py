"""Read the values of a sampled call, call its function again if need be, and journal it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from pmap_compat._observers import Map
from pmap_compat._tools.compare import abridging, counters, environment
from pmap_compat._tools.compare.capture import capture, capture_arguments, is_lost, walk
from pmap_compat._tools.compare.comparator import epsilon
from pmap_compat._tools.compare.file_format import Encoder
from pmap_compat._tools.compare.model import LOST, Nodes, SampledCall
from pmap_compat._tools.compare.pattern import replayed
from pmap_compat._tools.compare.rerun import CannotRerun, Rerunner
from pmap_compat._tools.compare.selection import Partners, Series, Turn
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


@dataclass
class Pending:
    """A call that is being read."""

    turn: Turn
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
        self._latest: dict[Series, tuple[SampledCall, environment.Environment]] = {}
        self._failed: set[Series] = set()  # those in which a call has differed
        self._short_path = functools.cache(lambda file: short_path(file, task.directory))
        self._advancing = functools.cache(lambda key: counters.advancing(partners.calls[key]))

    def begin(
        self,
        turn: Turn,
        invocation: Invocation,
        sources: Callable[[], dict[int, str]],
        may_replay: bool,
    ) -> Pending | None:
        """Read the inputs of a call, unless it is neither sampled nor one of the baseline's."""
        key, terms = turn.series.key, self._task.terms
        partners = self._partners.by_number(turn)
        is_wanted = turn.is_sampled or bool(partners)
        if not (is_wanted or self._partners.awaits(key)):
            return None
        pending = Pending(turn, invocation, self._described(turn, invocation), partners)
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

    def write_last(self, turn: Turn, invocation: Invocation, result: Any) -> None:
        """Write a call that ended a while ago. Some of its arrays may since have been donated."""
        if wait_for([x for x in jax.tree.leaves(result) if not is_lost(x)]):
            return
        pending = Pending(turn, invocation, self._described(turn, invocation))
        earlier, setup = self._latest.get(turn.series, (pending.call, None))
        self._read_inputs(pending, None)
        call = self._with_outputs(pending, result)
        sources = {node.path: node.source for node in earlier.inputs}
        inputs = tuple(replace(x, source=sources.get(x.path)) for x in call.inputs)
        call = replace(call, inputs=inputs)
        if setup == environment.current():  # or else the program has left a `with` block of JAX's
            call = self._repeated(pending, call, _refilled(call, earlier, result))
        self._write(pending, call)

    def _described(self, turn: Turn, invocation: Invocation) -> SampledCall:
        subject = turn.subject
        return SampledCall(
            *turn.series.key,
            turn.number,
            self._place(*subject.definition),
            self._place(*invocation.site),
            through=outer_calls.title(invocation.map) if subject.is_held else None,
            moved=subject.moved,
            overall=turn.overall,
        )

    def _replay(self, pending: Pending) -> None:
        invocation = pending.invocation
        if not pending.turn.series.ordered:
            self._note(f"replay of {pending.call.function}, whose calls come in no fixed order")
        elif pending.partners:
            recorded = self._partners.calls[pending.call.key][pending.partners[-1]]
            arguments = replayed(invocation.args, invocation.kwargs, recorded.inputs)
            invocation.args, invocation.kwargs = arguments

    def _read_inputs(self, pending: Pending, sources: dict[int, str] | None) -> None:
        args, kwargs = pending.invocation.args, pending.invocation.kwargs
        abridges_later = not self._task.baseline and abridging.is_small((args, kwargs))
        inputs = capture_arguments(
            args,
            kwargs,
            max_elements=None if abridges_later else self._task.limits.elements,
            like=pending.like.inputs if pending.like else (),
            moved=pending.call.moved,
            sources=sources,
            kept=pending.kept,
        )
        pending.call = replace(pending.call, inputs=inputs)

    def _with_outputs(self, pending: Pending, result: Any) -> SampledCall:
        call, like = pending.call, pending.like.outputs if pending.like else ()
        inputs = call.inputs
        if not self._task.baseline:
            inputs = abridging.abridged(inputs, result, self._task.limits.elements)
        return replace(call, inputs=inputs, outputs=self._read_outputs(result, like, call.moved))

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
                recorded_narrowest=self._partners.narrowest(call.key),
            )
            if not self._task.baseline:
                stand_ins = rerunner.on_stand_ins(inputs, call.outputs)
                return replace(call, stand_ins=stand_ins, narrowest=rerunner.narrowest)
            recorded, terms = self._partners.calls[call.key], self._task.terms
            series, kept = pending.turn.series, pending.kept
            if series.ordered:
                partner = recorded[pending.partners[-1]]
                astray = counters.astray(self._advancing(call.key), partner, call, rerunner.needs)
                call = replace(call, astray=astray)
            checks = [
                rerunner.check(
                    position, recorded[position], call, kept, terms, series in self._failed
                )
                for position in pending.partners
            ]
            if all(check.differs for check in checks):
                self._failed.add(series)
            elif any(check.noise for check in checks):
                self._note_precision(call, rerunner.narrowest)
            return replace(call, checks=tuple(checks))
        except CannotRerun as error:
            obstacle = str(error)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0][:200]
            obstacle = f"calling it again raised {type(error).__name__}: {first_line}"
        if not self._task.baseline:
            self._note(f"stand-ins for the large or donated inputs of {call.function}: {obstacle}")
        return replace(call, obstacle=obstacle)

    def _note_precision(self, call: SampledCall, narrowest: str) -> None:
        if epsilon(narrowest) > epsilon("float32") and not self._partners.narrowest(call.key):
            self._note(
                f"differences in {call.function} within the rounding of {narrowest}, which it "
                "computes in; the baseline does not say whether it did so before"
            )

    def _write(self, pending: Pending, call: SampledCall) -> None:
        setup = environment.current()
        if call.error is None:
            self._latest[pending.turn.series] = call, setup
        with self._lock:
            self._journal.add(journal_entry(call, pending.turn.began, setup, self._encoder))
            self._encoder.forget_older()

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
