"""Feed the observer hook with the calls that do not pass through our own engine.

Those are the calls of JAX's own `pmap`, of `jit(pmap(f))`, and of recorded functions that have
moved to `jit` or `shard_map`. Every other result of these factories is left as it is.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

from pmap_compat import _observers
from pmap_compat._import_hook import after_import
from pmap_compat._observers import Map
from pmap_compat._tools.trace.identity import identify, map_of, stem

_Factory = Callable[..., Any]

_followed: list[frozenset[str]] = []


def has_moved(map: Map) -> bool:
    """Whether this is no pmap but a `jit` or a `shard_map`, whose values lack the leading axis."""
    return "moved" in map.options


@contextlib.contextmanager
def following(functions: Iterable[str]) -> Iterator[None]:
    """Observe the functions of these names that are given to `jit` or `shard_map` meanwhile."""
    stems = frozenset(map(stem, functions))
    _followed.append(stems)
    try:
        yield
    finally:
        _followed.remove(stems)


def tapped() -> contextlib.ExitStack:
    """Wrap JAX's factories, once jax is imported, until closed."""
    undo = contextlib.ExitStack()

    def wrap() -> None:
        namespace = vars(sys.modules["jax"])
        for name, wrapping in (("pmap", _wrap_pmap), ("jit", _wrap), ("shard_map", _wrap)):
            original = namespace.get(name)
            if original is None or (name == "pmap" and not original.__module__.startswith("jax")):
                continue  # our own pmap tells the hook itself
            namespace[name] = wrapper = functools.wraps(original)(wrapping(original))
            undo.callback(_restore, namespace, name, wrapper, original)

    undo.callback(after_import("jax", wrap))
    return undo


def _restore(namespace: dict[str, Any], name: str, wrapper: Any, original: Any) -> None:
    if namespace.get(name) is wrapper:
        namespace[name] = original


def _wrap_pmap(factory: _Factory) -> _Factory:
    def pmap(*args: Any, **kwargs: Any) -> Any:
        mapped = factory(*args, **kwargs)
        if isinstance(mapped, PmapFunction):  # the taps of two launchers
            return mapped
        options = dict(inspect.signature(factory).bind(*args, **kwargs).arguments)
        fun = options.pop(next(iter(options)))
        return PmapFunction(mapped, Map(fun, options, _observers.caller()))

    return pmap


def _wrap(factory: _Factory) -> _Factory:
    def wrapper(*args: Any, **options: Any) -> Any:
        made = factory(*args, **options)
        fun = args[0] if args else options.get("fun")
        if fun is None:  # a decorator, which has yet to get its function
            return functools.partial(wrapper, **options)
        if isinstance(made, _Proxy):
            return made
        map = map_of(fun) if factory.__name__ == "jit" else None
        if map is None and any(stem(identify(fun).name) in stems for stems in _followed):
            map = Map(fun, {"moved": factory.__name__}, _observers.caller())
        return made if map is None else _Transformed(made, map)

    return wrapper


class _Proxy:
    def __init__(self, target: Any, map: Map) -> None:
        self._pmap_target = target
        self._map = map

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _observers.notify(self._map, self._pmap_target, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(object.__getattribute__(self, "_pmap_target"), name)
        if name not in ("trace", "lower", "compile"):
            return attribute
        return lambda *args, **kwargs: _Stage(attribute(*args, **kwargs), self._map)

    def __repr__(self) -> str:
        return repr(self._pmap_target)


class _Stage(_Proxy):
    """A step of `f.trace(...).lower().compile()`, whose end is called in place of `f`."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance(stage, jax.stages.Compiled)
        return self._pmap_target.__class__


class _Function(_Proxy):
    def __init__(self, target: Any, map: Map) -> None:
        super().__init__(target, map)
        functools.update_wrapper(self, target, updated=())
        self.__wrapped__ = getattr(target, "__wrapped__", target)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Function:
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name  # a decorated function pickles by name
        return _restored, (type(self), self._pmap_target, self._map)


def _restored(kind: type[_Function], target: Any, map: Map) -> _Function:
    return kind(target, map)


class PmapFunction(_Function):  # Haiku and chex know a pmapped function by this name
    pass


class _Transformed(_Function, _Stage):
    """The result of `jit` or `shard_map`."""
