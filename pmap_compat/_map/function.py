"""The callable that `pmap` returns."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from pmap_compat._arrays.transfer import place
from pmap_compat._events import listeners
from pmap_compat._jax.dispatch import InvalidValue, cached_dispatch
from pmap_compat._jax.screening import is_suspect
from pmap_compat._map.calls import Calls
from pmap_compat._map.options import Options
from pmap_compat._map.program import invalid_value_error
from pmap_compat._map.stages import Lowered, Traced
from pmap_compat._map.trace import function_name


class PmapFunction:
    """A function mapped over devices. Haiku and chex recognise it by the name of this class."""

    def __init__(self, fun: Callable[..., Any], options: Options) -> None:
        attributes = getattr(fun, "__dict__", {}).items()
        vars(self).update((k, v) for k, v in attributes if not hasattr(PmapFunction, k))
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._calls = fun, Calls(fun, options)
        self._dispatch = cached_dispatch(function_name(fun), self._calls, options.static, place)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        calls = self._calls
        if listeners or (calls.needs_screening and is_suspect(args, kwargs, calls.options.donated)):
            return calls(*args, **kwargs)[0]
        try:
            return self._dispatch(*args, **kwargs)
        except InvalidValue as error:
            raise invalid_value_error(function_name(self._fun), error) from None
        except (TypeError, ValueError):
            if calls.options.static:  # The C++ cache does not say which one it cannot hash.
                calls.arguments(args, kwargs)
            raise

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        """Trace for these arguments, which may be `jax.ShapeDtypeStruct`s."""
        arguments = self._calls.arguments(args, kwargs)
        return Traced.of(self._fun, self._calls.options, arguments, self._calls.trace(arguments))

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
