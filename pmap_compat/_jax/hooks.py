"""The private places that `install()` patches, each checked before it is handed out.

No check touches a device. A function here raises `UnsupportedJaxError` if its hook is gone or
has stopped working as we rely on it to.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pmap_compat._errors import UnsupportedJaxError
from pmap_compat._jax import find
from pmap_compat._jax.dispatch import SharedShortcuts


class Hook(NamedTuple):
    """An attribute of a module or class, or an entry of a dict."""

    owner: Any
    name: Any

    @property
    def value(self) -> Any:
        return (
            self.owner[self.name]
            if isinstance(self.owner, dict)
            else getattr(self.owner, self.name)
        )


def _expect(condition: Any, what: str) -> None:
    if not condition:
        raise UnsupportedJaxError(f"{what} is not as expected in JAX {jax.__version__}")


def _function(path: str, *parameters: str, used_by: str | None = None) -> Hook:
    """A module's function with these leading parameters, which `used_by` looks up by name."""
    module, name = path.split(":")
    function = find(path)
    _expect(callable(function), path)
    actual = list(inspect.signature(function).parameters) if parameters else []
    _expect(actual[: len(parameters)] == list(parameters), f"the signature of {path}")
    if used_by is not None:
        code = getattr(inspect.unwrap(find(used_by) or (lambda: None)), "__code__", None)
        _expect(name in getattr(code, "co_names", ()), f"the use of {path}")
    return Hook(find(module), name)


def array_classes() -> tuple[type, type]:
    """The concrete classes of numeric arrays and of key arrays."""
    arrays = find("array:ArrayImpl")
    keys = find("random.prng:PRNGKeyArray") or find("prng:PRNGKeyArray")
    for cls in (arrays, keys):
        _expect(cls is not None and "__getitem__" in vars(cls), "the array class")
    return arrays, keys


def type_rules() -> list[Hook]:
    """The functions that give the abstract type of each class of array."""
    rules = find("core:pytype_aval_mappings")
    _expect(isinstance(rules, dict) and set(array_classes()) <= set(rules), "the table of types")
    return [Hook(rules, cls) for cls in array_classes()]


def argument_description() -> Hook:
    """The function by which jit learns where an argument is, and whether it may move."""
    hook = _function("pjit:convert_to_metaty", "arg", used_by="pjit:_pjit_call_impl_python")
    resolve, unspecified = find("pjit:_resolve_in_shardings"), find("sharding_impls:UNSPECIFIED")
    try:
        description = as_movable(hook.value(np.zeros(1, np.float32)))
        works = list(resolve([description], [unspecified])) == [unspecified]
    except Exception:
        works = False
    _expect(works, "jit's description of its arguments")
    return hook


def as_movable(description: Any) -> Any:
    return description.replace(sharding=None, format=None, committed=False)


def shortcut_builder() -> Hook:
    """The function that decides, after a jit call, how to repeat it from C++."""
    return _function("pjit:_get_fastpath_data", "executable", "out_tree", "args_flat", "out_flat")


def uncached_call() -> Hook:
    """The function that runs a jit call in Python; it returns the results and the executable."""
    hook = _function("pjit:_pjit_call_impl_python", "args")
    names = inspect.signature(hook.value).parameters
    _expect({"in_shardings", "donated_invars"} <= set(names), "the signature of jit's call")
    return hook


def shortcut_arguments(shortcut: Any, args: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The arguments that a shortcut passes to its executable, each with the sharding expected."""
    kept = [x for x, keep in zip([*shortcut.const_args, *args], shortcut.kept_var_bitvec) if keep]
    return list(zip(kept, shortcut.in_shardings))


def executable_devices(executable: Any) -> tuple[Any, ...]:
    return tuple(executable.xla_executable.local_devices())


def device_order(sharding: Any) -> tuple[Any, ...]:
    return tuple(sharding._device_assignment)


def compiled_argument_check() -> Hook:
    """The function by which an ahead-of-time executable refuses misplaced arguments."""
    return _function("interpreters.pxla:check_array_xla_sharding_layout_match")


def copy_rule() -> Hook:
    """How `jnp.copy` and `copy.deepcopy` run outside a trace."""
    primitive = find("lax.lax:copy_p")
    _expect("impl" in getattr(primitive, "__dict__", ()), "the copy primitive")
    return Hook(primitive, "impl")


def device_choice() -> tuple[Hook, Hook]:
    """How jit finds the shardings inside a jaxpr, and how it agrees on devices."""
    caller = "interpreters.pxla:lower_sharding_computation"
    _expect(find("stages:MismatchType.ARG_SHARDING"), "jit's kinds of sharding")
    return (
        _function("dispatch:get_intermediate_shardings", used_by=caller),
        _function(
            "interpreters.pxla:_get_and_check_device_assignment", "shardings", used_by=caller
        ),
    )


def option_table() -> dict[str, Any]:
    """The options behind `jax.config.update` and `jax.config.values`."""
    table = getattr(jax.config, "_value_holders", None)
    _expect(isinstance(table, dict), "the table of options")
    holders = table.values()  # type: ignore[union-attr]
    _expect(all(hasattr(holder, "_set") for holder in holders), "the table of options")
    return table  # type: ignore[return-value]


class FixedOption:
    """An entry for that table which accepts any update and keeps its value."""

    def __init__(self, value: Any, on_update: Callable[[Any], object]) -> None:
        self.value, self._set = value, on_update


def forget_shortcuts() -> None:
    """Empty jit's C++ caches, which remember how arguments were treated. Nothing recompiles."""
    SharedShortcuts.clear_all()
    clearers = [
        find("lib:_jax.PjitFunctionCache.clear_all"),
        # These keep the entries of jitted functions that are gone, for when they are built again.
        find("pjit:_cpp_pjit_cache_fun_only.clear"),
        find("pjit:_cpp_pjit_cache_explicit_attributes.clear"),
    ]
    for clear in clearers if all(clearers) else [jax.clear_caches]:
        clear()
