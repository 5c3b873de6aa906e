"""Route the calls of every pmapped function through an observer.

The factories are wrapped, not the engines, so that this works alike on the legacy `jax.pmap`, on
today's, and on ours.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple, Protocol

from pmap_compat._import_hook import after_import

_MOST_WRAPPERS = 100


class Origin(NamedTuple):
    function: str
    definition: tuple[str, int]  # file and line
    pmap_site: tuple[str, int]  # file and line of the `pmap(...)`


class Observer(Protocol):
    def observe(
        self, origin: Origin, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any: ...


_observers: list[Observer | None] = [None]


@contextlib.contextmanager
def observing(observer: Observer | None) -> Iterator[None]:
    """Give the calls of every thread to `observer`, or to nobody."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.pop()


def tapped() -> contextlib.ExitStack:
    """Wrap `jax.pmap` and `pmap_compat.pmap`, each once its module is imported, until closed."""
    undo = contextlib.ExitStack()

    def wrap(module: str) -> None:
        namespace = vars(sys.modules[module])
        if (original := namespace.get("pmap")) is not None:
            namespace["pmap"] = wrapper = _wrap_factory(original)
            undo.callback(_restore, namespace, wrapper, original)

    # Each of our modules hands the name to the next, and `api` also to a later `install()`.
    for module in ("jax", "pmap_compat._map.api", "pmap_compat._map", "pmap_compat"):
        undo.callback(after_import(module, functools.partial(wrap, module)))
    return undo


def _restore(namespace: dict[str, Any], wrapper: Any, original: Any) -> None:
    if namespace.get("pmap") is wrapper:
        namespace["pmap"] = original


def _wrap_factory(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def pmap(fun: Any, *args: Any, **kwargs: Any) -> Any:
        mapped = factory(fun, *args, **kwargs)
        if isinstance(mapped, PmapFunction):  # one factory handed over to another
            return mapped
        return PmapFunction(mapped, Origin(*_identify(fun), caller()))

    return pmap


def caller() -> tuple[str, int]:
    """The file and line of the nearest frame outside this package."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("pmap_compat."):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _identify(fun: Any) -> tuple[str, tuple[str, int]]:
    """The name and place of the function below any wrappers, which JAX names as it pleases."""
    for _ in range(_MOST_WRAPPERS):
        if isinstance(fun, functools.partial):
            fun = fun.func
        elif hasattr(fun, "__wrapped__"):
            fun = fun.__wrapped__
        else:
            break
    name = getattr(fun, "__qualname__", None) or getattr(fun, "__name__", None)
    code = getattr(fun, "__code__", None) or getattr(type(fun).__call__, "__code__", None)
    place = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
    return name if isinstance(name, str) else type(fun).__qualname__, place


class _Proxy:
    def __init__(self, target: Any, origin: Origin) -> None:
        self._pmap_target = target
        self._pmap_origin = origin

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (observer := _observers[-1]) is None:
            return self._pmap_target(*args, **kwargs)
        return observer.observe(self._pmap_origin, self._pmap_target, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(object.__getattribute__(self, "_pmap_target"), name)
        if name not in ("trace", "lower", "compile"):
            return attribute
        return lambda *args, **kwargs: _Stage(attribute(*args, **kwargs), self._pmap_origin)

    def __repr__(self) -> str:
        return repr(self._pmap_target)


class _Stage(_Proxy):
    """A step of `f.trace(...).lower().compile()`, whose end is called in place of `f`."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance(stage, jax.stages.Compiled)
        return type(self._pmap_target)


class PmapFunction(_Proxy):  # Haiku and chex know a pmapped function by this name
    def __init__(self, target: Any, origin: Origin) -> None:
        super().__init__(target, origin)
        functools.update_wrapper(self, target, updated=())
        self.__wrapped__ = getattr(target, "__wrapped__", target)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name  # a decorated function pickles by name
        return PmapFunction, (self._pmap_target, self._pmap_origin)
