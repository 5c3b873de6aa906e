"""The traces and the call path of one function under one set of options."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from pmap_compat import _events, _observers
from pmap_compat._arrays.layout import clear_with_jax
from pmap_compat._jax import dispatch, screening, tracing
from pmap_compat._map import announce, rules
from pmap_compat._map.arguments import Arguments
from pmap_compat._map.body import Body
from pmap_compat._map.options import Options
from pmap_compat._map.program import compiled_program
from pmap_compat._map.trace import Trace, trace


class _Traces:
    """The traces of one function under one set of options. It does not hold the function."""

    def __init__(self) -> None:
        self.by_signature: dict[Hashable, Trace] = {}
        self.lock = threading.RLock()

    @functools.cached_property
    def shortcuts(self) -> dispatch.SharedShortcuts:
        return dispatch.SharedShortcuts()


class _Registry:
    """Lets a function that is wrapped again find its traces, for as long as it lives."""

    def __init__(self) -> None:
        self._shared: weakref.WeakKeyDictionary[Any, dict[Options, _Traces]]
        self._shared = weakref.WeakKeyDictionary()
        self._all: weakref.WeakSet[_Traces] = weakref.WeakSet()
        self._lock = threading.RLock()

    def traces_of(self, fun: Callable[..., Any], options: Options) -> _Traces:
        traces = _Traces()
        with self._lock:
            with contextlib.suppress(TypeError):  # Unhashable, or not weakly referable: unshared.
                traces = self._shared.setdefault(fun, {}).setdefault(options, traces)
            self._all.add(traces)
        return traces

    def cache_clear(self) -> None:
        dispatch.SharedShortcuts.clear_all()
        with self._lock:
            for traces in list(self._all):
                traces.by_signature.clear()


_registry = _Registry()
clear_with_jax(_registry)


class Calls:
    """The way from arguments to results when no shortcut applies."""

    def __init__(self, fun: Callable[..., Any], options: Options) -> None:
        self.fun, self.options = fun, options
        self.map = _observers.Map(fun, options.as_keywords(), _observers.caller())
        self.bodies: weakref.WeakSet[Body] = weakref.WeakSet()  # those that this wrapper has run
        self._traces = _registry.traces_of(fun, options)
        # `pmap(f)(x)` in a loop wraps a function that has run before.
        self.shortcuts = self._traces.shortcuts if self._traces.by_signature else None
        # Another wrapper's shortcut may be for any number of devices.
        self.needs_screening = self.shortcuts is not None and screening.is_needed(devices=2)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The result, and a shortcut for the next call like this one, or None."""
        if _observers.active:
            return _observers.notify(
                self.map, lambda *a, **k: self._run(a, k)[0], args, kwargs
            ), None
        return self._run(args, kwargs)

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        arguments = self.arguments(args, kwargs)
        body, closed_over, donated, structure = self.trace(arguments)
        if _events.listeners:
            announce.call(self.options, arguments, body)
        leaves = arguments.leaves
        if closed_over or not tracing.is_top_level():
            return structure.unflatten(rules.bind(body, closed_over + leaves, donated)), None
        arguments.check_buffers(donated)
        program = compiled_program(body, donated)
        self.bodies.add(body)
        if program.needs_screening:
            self.needs_screening = True
        result = structure.unflatten(program(leaves))
        return result, None if _events.listeners else program.shortcut(leaves, result)

    def arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(self.fun, self.options, args, kwargs)

    def trace(self, arguments: Arguments) -> Trace:
        if jax.config.jax_disable_jit:  # Whoever debugs this way expects the Python to run.
            return trace(self.fun, self.options, arguments)
        with tracing.without_mesh():
            key = arguments.signature(), tracing.settings()
        known = self._traces.by_signature
        found = known.get(key)
        if found is None:
            with self._traces.lock:
                found = known.get(key) or trace(self.fun, self.options, arguments)
                if not found.closed_over:
                    known[key] = found
        return found

    def clear(self) -> None:
        self._traces.shortcuts.clear()
        self.bodies.clear()
        self._traces.by_signature.clear()
