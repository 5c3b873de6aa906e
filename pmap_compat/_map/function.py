"""The callable that `pmap` returns."""

from __future__ import annotations

import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pmap_compat import _events
from pmap_compat._arrays.transfer import place
from pmap_compat._jax import dispatch, hooks, screening
from pmap_compat._map.calls import Calls
from pmap_compat._map.options import Options
from pmap_compat._map.stages import Lowered, Traced
from pmap_compat._map.trace import function_name

# A report has to see every call. While it listens, no new shortcuts are made.
_events.on_listening.append(hooks.forget_shortcuts)


class PmapFunction:
    """A function mapped over devices. Haiku and chex recognise it by the name of this class."""

    def __init__(self, fun: Callable[..., Any], options: Options) -> None:
        attributes = getattr(fun, "__dict__", {}).items()
        vars(self).update((k, v) for k, v in attributes if not hasattr(PmapFunction, k))
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._calls = fun, Calls(fun, options)
        self._map = self._calls.map
        calls, owner = self._calls, weakref.ref(self)

        def miss(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            result, shortcut = calls(*args, **kwargs)
            if calls.needs_screening and (function := owner()) is not None:
                function._check_each_call()
            return result, shortcut

        self._dispatch = dispatch.cached_dispatch(
            function_name(fun), miss, options.static, place, calls.shortcuts
        )
        self._entry = self._dispatch
        if options.static or calls.needs_screening:
            self._check_each_call()

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    else:
        # Straight into C++: a method here would add a fifth to the time of a small call.
        __call__ = property(operator.attrgetter("_entry"))

        def __getattr__(self, name: str) -> Any:
            if name != "__signature__":  # which `inspect` cannot get from that `__call__`
                raise AttributeError(f"'PmapFunction' object has no attribute {name!r}")
            return inspect.signature(self._fun)

    def _check_each_call(self) -> None:
        self._entry = functools.partial(_checked_call, self._calls, self._dispatch)

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        """Trace for these arguments, which may be `jax.ShapeDtypeStruct`s."""
        arguments = self._calls.arguments(args, kwargs)
        return Traced.of(
            self._calls.map, self._calls.options, arguments, self._calls.trace(arguments)
        )

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """Lower for these arguments; `.compile()` then gives a function of the dynamic ones."""
        return self.trace(*args, **kwargs).lower()

    @property
    def _cache_size(self) -> int:
        return len(self._calls.bodies)

    def _cache_clear(self) -> None:
        self._calls.clear()
        getattr(self._dispatch, "_clear_cache", lambda: None)()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> PmapFunction:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return PmapFunction, (self._fun, self._calls.options)

    def __repr__(self) -> str:
        return f"<PmapFunction of {self._fun!r}>"


def _checked_call(calls: Calls, cached: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if calls.needs_screening and screening.is_suspect(args, kwargs, calls.options.donated):
        return calls(*args, **kwargs)[0]
    try:
        return cached(*args, **kwargs)
    except (TypeError, ValueError):
        if calls.options.static:  # The C++ cache does not say which one it cannot hash.
            calls.arguments(args, kwargs)
        raise
