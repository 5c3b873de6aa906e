"""The one way from arguments to results, for a pmapped function and for a compiled one."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from pmap_compat import _events, _observers
from pmap_compat._arrays.transfer import place
from pmap_compat._jax import call_cache, tracing
from pmap_compat._jax.private_names import CALL_CACHE
from pmap_compat._jax.types import PyTree
from pmap_compat._map import announce
from pmap_compat._map.options import Options
from pmap_compat._map.run.program import Program, compiled_program
from pmap_compat._map.trace.arguments import Arguments
from pmap_compat._map.trace.traces import Row, Trace, Traces, function_name, keeps_arguments
from pmap_compat._map.transforms import eager, transformed_calls

Args = Sequence[Any]
Kwargs = dict[str, Any]

# Whoever watches has to see every call. Meanwhile, no new shortcuts are made.
_events.on_listening.append(call_cache.forget)


class Calls:
    """The calls of one `pmap(...)`. It holds no reference to itself, so it is freed at once."""

    def __init__(self, map: _observers.Map, options: Options) -> None:
        self.map, self.options = map, options
        self.programs: weakref.WeakSet[Program] = weakref.WeakSet()  # those that it has run
        self.static, self.donated = options.static, options.donated  # positions in a call
        self.needs_screening = self.spans_processes = False  # true of any of its programs

    @functools.cached_property
    def traces(self) -> Traces:
        return Traces.of(self.map.fun, self.options)

    def row(self, args: Args, kwargs: Kwargs) -> Row:
        """The checked arguments, with the function."""
        return Row(self.map.fun, self.options, Arguments(self.map.fun, self.options, args, kwargs))

    def prepare(self, row: Row) -> tuple[Trace, Program | None]:
        """The trace, and its program unless a transformation takes the call."""
        trace = self.traces.get(row)
        if keeps_arguments():
            trace = trace._replace(donated=())
        if trace.body.captured or not tracing.is_top_level():
            return trace, None
        return trace, compiled_program(trace.body, trace.donated)

    def runs_eagerly(self) -> bool:
        return eager.applies()

    def can_repeat(self, args: Args) -> bool:
        return not (self.donated and keeps_arguments())

    def call(self, /, *args: Any, **kwargs: Any) -> PyTree:
        return self.miss(args, kwargs, wants_shortcut=False)[0]

    def miss(
        self, args: tuple[Any, ...], kwargs: Kwargs, wants_shortcut: bool
    ) -> tuple[PyTree, call_cache.Shortcut]:
        """The result, and a shortcut for the next call like this one, or None."""
        if _observers.active:
            return _observers.notify(self.map, self._proceed, args, kwargs), None
        return self._run(args, kwargs, wants_shortcut and not _events.listeners)

    def _proceed(self, /, *args: Any, **kwargs: Any) -> PyTree:
        return self._run(args, kwargs, wants_shortcut=False)[0]

    def _run(
        self, args: Args, kwargs: Kwargs, wants_shortcut: bool
    ) -> tuple[PyTree, call_cache.Shortcut]:
        row = self.row(args, kwargs)
        arguments, shortcut = row.arguments, None
        if self.runs_eagerly():
            arguments.check_buffers(())
            with contextlib.suppress(eager.NeedsTracing):
                return eager.run(row), None
        trace, program = self.prepare(row)
        body, donated, structure = trace.body, trace.donated, trace.out_structure
        if _events.listeners:
            announce.call(self.options, arguments, trace)
        if program is None:
            with body.backed_by(row):
                return structure.unflatten(
                    transformed_calls.bind(body, arguments.leaves, donated)
                ), None
        arguments.check_buffers(donated)
        self._note(program)
        results = program(arguments.leaves)
        if wants_shortcut:
            shortcut = program.shortcut(arguments.leaves, results, structure)
        return structure.unflatten(results), shortcut

    def _note(self, program: Program) -> None:
        """As flags, since one thread cannot go through `programs` while another adds to it."""
        self.programs.add(program)
        if program.needs_screening:
            self.needs_screening = True
        if program.spans_processes:
            self.spans_processes = True


class Entry:
    """`call` is where a call comes in: `Calls` itself, or the call cache in front of it."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._cached: Any = None
        self.call: Callable[..., PyTree] = functools.partial(_first_call, weakref.ref(self), calls)

    def open(self) -> None:
        """Not before the first call, since an extra's self-test may touch the devices."""
        calls, owner = self._calls, weakref.ref(self)

        def miss(*args: Any, **kwargs: Any) -> tuple[PyTree, call_cache.Shortcut]:
            result, shortcut = calls.miss(args, kwargs, calls.can_repeat(args))
            if entry := owner():
                if shortcut and calls.needs_screening:
                    entry._guard(screens=True)
                elif calls.spans_processes:
                    entry.call = calls.call  # The cache would look at every leaf, and then miss.
            return result, shortcut

        self.call = calls.call
        if CALL_CACHE.on:
            name = function_name(calls.map.fun)
            self.call = self._cached = call_cache.cached(name, miss, calls.static, place)
            if calls.static or calls.donated:
                self._guard(screens=False)

    def clear(self) -> None:
        if self._cached is not None:
            call_cache.forget(self._cached)

    def _guard(self, screens: bool) -> None:
        self.call = functools.partial(_guarded_call, self._calls, self._cached, screens)


def _first_call(owner: weakref.ref[Entry], calls: Calls, /, *args: Any, **kwargs: Any) -> PyTree:
    if (entry := owner()) is None:
        return calls.call(*args, **kwargs)
    entry.open()
    return entry.call(*args, **kwargs)


def _guarded_call(
    calls: Calls, cached: Callable[..., PyTree], screens: bool, /, *args: Any, **kwargs: Any
) -> PyTree:
    """Keep from the cache the calls that it would get wrong."""
    if (calls.donated and keeps_arguments()) or (
        screens and call_cache.misuses_donation(args, kwargs, calls.donated)
    ):
        return calls.call(*args, **kwargs)
    try:
        return cached(*args, **kwargs)
    except (TypeError, ValueError):
        if calls.static:  # The cache does not say which one it cannot hash.
            calls.row(args, kwargs)
        raise
