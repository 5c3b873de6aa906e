"""Launching executables: jit's C++ call cache, and launches that span processes."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import jax

from pmap_compat._errors import invalid_value_error
from pmap_compat._jax import LEGACY_ENGINE_IS_DEFAULT, find
from pmap_compat._jax.buffers import ArrayImpl, uncommitted

_cpp_function = find("lib:_jax.pjit")
_CallCache = find("lib:_jax.PjitFunctionCache")
_CacheKeys = find("interpreters.pxla:JitGlobalCppCacheKeys")
_Shortcut = find("interpreters.pxla:MeshExecutableFastpathData")
_registry = find("tree_util:dispatch_registry")
_forget_pruned = find("interpreters.pxla:_dce_jaxpr.evict_weakref")
_execute = find("lib:_jax.LoadedExecutable.execute_sharded")

_SHORTCUT_FIELDS = (
    *("xla_executable", "out_pytree_def", "in_shardings", "out_shardings", "out_avals"),
    *("out_committed", "kept_var_bitvec", "in_device_local_layouts", "const_args"),
)

# What `jax_debug_nans` raises below jit, which then turns it into a FloatingPointError.
InvalidValue: type[Exception] = find("api_util:InternalFloatingPointError") or FloatingPointError


class SharedShortcuts:
    """Shortcuts that outlive the `cached_dispatch` that made them, for the next one like it."""

    _all: ClassVar[weakref.WeakSet[SharedShortcuts]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._all.add(self)
        self.cache = _CallCache() if _shortcuts_work() else None
        self._users: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The cache files its entries under this function, and calls it under `disable_jit`."""
        with self._lock:
            uncached = next(iter(self._users))  # They all do the same, and the caller's is alive.
        return uncached(*args, **kwargs)

    def add_user(self, uncached: Callable[..., Any]) -> None:
        with self._lock:
            self._users.add(uncached)

    def clear(self) -> None:
        if self.cache is not None:
            self.cache.clear()

    @classmethod
    def clear_all(cls) -> None:
        for shortcuts in list(cls._all):
            shortcuts.clear()


def cached_dispatch(
    name: str,
    miss: Callable[..., tuple[Any, Any]],
    static_argnums: Sequence[int],
    place: Callable[[Any, Any], jax.Array],
    shared: SharedShortcuts | None = None,
) -> Callable[..., Any]:
    """Put jit's C++ cache in front of `miss`, which returns a result and a `shortcut` or None.

    Later calls with the same structure, types, placements, static arguments and settings run the
    shortcut without entering Python, except to `place` arguments that have to move.
    """

    def uncached(*args: Any, **kwargs: Any) -> Any:
        return miss(*args, **kwargs)[0]

    def on_miss(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
        return (*miss(*args, **kwargs), False)

    def on_move(value: Any, sharding: Any, layout: Any) -> jax.Array:
        return place(value, sharding)

    def on_invalid_value(*args: Any, **kwargs: Any) -> None:
        raise invalid_value_error(name, sys.exc_info()[1])

    if not _shortcuts_work():
        return uncached
    if shared is not None:
        shared.add_user(uncached)
    key, cache = (uncached, None) if shared is None else (shared, shared.cache)
    try:
        cached = _cpp_function(
            name, key, on_miss, list(static_argnums), [], _CacheKeys(), _registry, on_move, cache
        )
    except TypeError:
        return uncached
    cached._uncached = uncached  # `shared` holds it weakly, or it would keep the function alive.
    cached._fun = on_invalid_value  # `jax_debug_nans` calls this to locate what it has found.
    return cached


def flatten_as_launched(tree: Any) -> tuple[list[Any], Any]:
    """Flatten as the C++ cache does, with key arrays replaced by their data."""
    return jax.tree_util.tree_flatten(tree) if _registry is None else _registry.flatten(tree, None)


def _shortcuts_work() -> bool:
    pieces = _cpp_function, _CallCache, _CacheKeys, _registry
    if LEGACY_ENGINE_IS_DEFAULT or None in pieces:
        return False
    return getattr(_Shortcut, "_fields", None) == _SHORTCUT_FIELDS


def shortcut(compiled: Any, in_shardings: Sequence[Any], result: Any) -> Any:
    """What the C++ cache needs to repeat the call that gave `result`, or None if it cannot.

    It moves an argument only if that is on the host or on another number of devices; it takes
    any other as it is. The caller must have checked that this is right.
    """
    if not _shortcuts_work():
        return None
    try:
        executable = compiled._executable
        call, layouts = executable.unsafe_call, executable._dispatch_in_layouts
        if call.has_unordered_effects or call.has_host_callbacks or call.mut:
            return None
        constants = _constants(compiled)
        shardings = [*executable._in_shardings[: len(constants)], *in_shardings]
    except AttributeError:
        return None
    arrays, structure = flatten_as_launched(result)
    if len(layouts) != len(shardings) or not all(isinstance(a, jax.Array) for a in arrays):
        return None
    return _Shortcut(
        executable.xla_executable,
        structure,
        shardings,
        [array.sharding for array in arrays],
        [array.aval for array in arrays],
        [array._committed for array in arrays],
        [True] * len(shardings),
        layouts,
        constants,
    )


def uncommitted_results(jitted: Any) -> Callable[..., list[jax.Array]]:
    """`jitted(arrays, statics)` for arrays on one device, with results that are free to move."""

    def miss(arrays: list[jax.Array], statics: Any) -> tuple[Any, Any]:
        # Uncommitted arguments would move to the default device, unlike a shortcut's.
        if not _shortcuts_work() or not all(array.committed for array in arrays):
            return list(map(uncommitted, jitted(arrays, statics))), None
        compiled = jitted.lower(arrays, statics).compile()
        results = list(map(uncommitted, compiled(arrays)))
        return results, shortcut(compiled, [array.sharding for array in arrays], results)

    return cached_dispatch(jitted.__name__, miss, [1], jax.device_put)


def _constants(compiled: Any) -> list[Any]:
    """The closed-over arrays that newer releases pass as leading arguments, placed once."""
    if "_placed_constants" not in vars(compiled):
        values = compiled._params.const_args
        compiled._placed_constants = compiled._executable.shard_const_args(values) if values else []
    return compiled._placed_constants


def lower(traced: Any, **options: Any) -> Any:
    """`traced.lower()`, without the leak that `keep_unused=True` has from JAX 0.11.

    A cache with weak keys then holds its key as its value, and with it the executable.
    """
    lowered = traced.lower(**options)
    if _forget_pruned is not None:
        _forget_pruned(traced.jaxpr)
    return lowered


def pairs_launches_by_text(platform: str) -> bool:
    return platform == "cpu" and "launch_id" in (getattr(_execute, "__doc__", None) or "")


def cross_process_launcher(compiled: Any, devices: Sequence[Any]) -> Callable[..., Any]:
    """A way to call `compiled` that meets its peers even if they compiled other constants.

    It takes arguments that are in place, and skips JAX's look at each, a third of a call's Python.
    """
    try:
        call, constants = compiled._executable.unsafe_call, _constants(compiled)
        call.in_handler = functools.partial(_buffers_of, call.in_handler)
        if pairs_launches_by_text(devices[0].platform):
            call.xla_executable = _NumberedLaunches(call.xla_executable, devices)
    except AttributeError:
        return compiled
    return functools.partial(call, *constants)


def _buffers_of(general: Callable[[Any], Any], arguments: list[Any]) -> Any:
    return arguments if set(map(type, arguments)) == {ArrayImpl} else general(arguments)


class _NumberedLaunches:
    """Numbers launches by their order on a set of devices.

    From JAX 0.12, CPU collectives pair up by a number derived from the program's text, so they
    hang if processes differ in a constant or even in the line that made the call.
    """

    _counters: ClassVar[dict[tuple[int, ...], Iterator[int]]] = {}

    def __init__(self, executable: Any, devices: Sequence[Any]) -> None:
        ids = tuple(device.id for device in devices)
        start = zlib.crc32(repr(ids).encode())
        self._executable = executable
        self._numbers = self._counters.setdefault(ids, itertools.count(start))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executable, name)

    def execute_sharded(self, arguments: Any, with_tokens: bool = False) -> Any:
        positive_int32 = next(self._numbers) % (2**31 - 1) + 1
        return self._executable.execute_sharded(arguments, with_tokens, positive_int32)
