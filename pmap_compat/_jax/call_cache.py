"""jit's C++ call cache, in front of a call path of our own."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from pmap_compat._errors import invalid_value_error
from pmap_compat._jax import buffers, launching, pacing
from pmap_compat._jax.private_names import CALL_CACHE
from pmap_compat._jax.types import PyTree, PyTreeDef, Sharding, Value

Shortcut: TypeAlias = Any  # what the cache needs to repeat a call; None if it must not
Miss = Callable[..., tuple[PyTree, Shortcut]]

_FIELDS = (
    *("xla_executable", "out_pytree_def", "in_shardings", "out_shardings", "out_avals"),
    *("out_committed", "kept_var_bitvec", "in_device_local_layouts", "const_args"),
)


def cached(
    name: str,
    miss: Miss,
    static_argnums: Sequence[int],
    place: Callable[[Value, Sharding], jax.Array],
) -> Callable[..., PyTree]:
    """Put the cache in front of `miss`, which returns a result and a `shortcut` or None.

    Later calls with the same structure, types, placements, static arguments and settings run the
    shortcut without entering Python, except to `place` arguments that have to move.
    """

    def uncached(*args: Any, **kwargs: Any) -> PyTree:
        return miss(*args, **kwargs)[0]

    def on_miss(*args: Any, **kwargs: Any) -> tuple[PyTree, Shortcut, bool]:
        return (*miss(*args, **kwargs), False)

    def on_move(value: Value, sharding: Sharding, layout: object) -> jax.Array:
        return place(value, sharding)

    def on_invalid_value(*args: Any, **kwargs: Any) -> None:
        error = sys.exc_info()[1]
        raise invalid_value_error(name, str(getattr(error, "ty", error)))

    private = CALL_CACHE.private
    statics, keys = list(static_argnums), private.keys()
    function = private.function(
        name, uncached, on_miss, statics, [], keys, private.registry, on_move, None
    )
    function._fun = on_invalid_value  # `jax_debug_nans` calls this to locate what it has found.
    return function


def forget(function: Any = None) -> None:
    """Empty the cache of one `cached` function, or of all, jit's included. Nothing recompiles."""
    if function is not None:
        function._clear_cache()
    elif CALL_CACHE.applies and not CALL_CACHE.missing():  # `on` might touch a device.
        CALL_CACHE.private.clear_all()


def shortcut(
    compiled: jax.stages.Compiled,
    in_shardings: Sequence[Sharding],
    results: Sequence[Value],
    structure: PyTreeDef,
    waits: bool = False,
) -> Shortcut:
    """How to repeat the launch that gave the flat `results`, and rebuild them as `structure`.

    The cache moves an argument only if that is on the host or on another number of devices; it
    takes any other as it is. The caller must have checked that this is right.
    """
    executable: Any = compiled._executable
    call, layouts = executable.unsafe_call, executable._dispatch_in_layouts
    if call.has_unordered_effects or call.has_host_callbacks or call.mut:
        return None
    constants = launching.placed_constants(compiled)
    shardings = [*executable._in_shardings[: len(constants)], *in_shardings]
    arrays, launched = CALL_CACHE.private.registry.flatten(
        _Rebuilt(results, structure, waits), None
    )
    if len(layouts) != len(shardings) or not buffers.are_arrays(arrays):
        return None
    has_keys = any(array is not result for array, result in zip(arrays, results))
    return CALL_CACHE.private.Shortcut(
        executable.xla_executable,
        launched if waits or has_keys else structure,
        shardings,
        [array.sharding for array in arrays],
        [array.aval for array in arrays],
        [array.committed for array in arrays],
        [True] * len(shardings),
        layouts,
        constants,
    )


class _Rebuilt:
    """A pytree node that is rebuilt as `structure`: our only way to run code after a launch."""

    def __init__(self, leaves: Sequence[Value], structure: PyTreeDef, waits: bool) -> None:
        self.flat = leaves, (structure, waits)

    @staticmethod
    def rebuild(how: tuple[PyTreeDef, bool], leaves: Sequence[Value]) -> PyTree:
        structure, waits = how
        if waits:
            pacing.wait_for_launch(leaves)
        return structure.unflatten(leaves)


jax.tree_util.register_pytree_node(_Rebuilt, lambda node: node.flat, _Rebuilt.rebuild)


def misuses_donation(args: Sequence[Any], kwargs: dict[str, Any], donated: Sequence[int]) -> bool:
    """Whether an argument may be deleted, or both donated and passed a second time."""
    arrays = _arrays((args, kwargs))
    if any(x.is_deleted() for x in arrays):
        return True
    if not donated or len(set(map(id, arrays))) == len(arrays):
        return False
    uses = collections.Counter(map(id, arrays))
    return any(uses[id(x)] > 1 for x in _arrays([a for i, a in enumerate(args) if i in donated]))


def _arrays(tree: PyTree) -> list[jax.Array]:
    leaves, _ = CALL_CACHE.private.registry.flatten(tree, None)  # with the data of keys
    return [x for x in leaves if buffers.IS_ARRAY_TYPE[type(x)]]


@CALL_CACHE.self_test
def _repeats_a_call() -> bool:
    devices = jax.local_devices()[:2]
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("x",)), jax.P("x"))
    x, misses = np.arange(2, dtype=np.int32), []
    double = jax.jit(lambda x: [2 * x], in_shardings=sharding, out_shardings=sharding)
    compiled = double.lower(jax.ShapeDtypeStruct(x.shape, x.dtype)).compile()
    structure = jax.tree.structure({"y": 0})

    def miss(x: np.ndarray, waits: bool) -> tuple[PyTree, Shortcut]:
        misses.append(waits)
        results = compiled(jax.device_put(x, sharding))
        repeat = shortcut(compiled, [sharding], results, structure, waits)
        return structure.unflatten(results), repeat

    if CALL_CACHE.private.Shortcut._fields != _FIELDS:
        return False
    function = cached("self_test", miss, [1], jax.device_put)
    got = [function(x + n, n % 2 == 1)["y"].tolist() for n in range(4)]
    forget(function)
    return got == [[2 * n, 2 * n + 2] for n in range(4)] and misses == [False, True]
