"""The names that JAX removed."""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
from jax.extend.core import Primitive

from pmap_compat._arrays import replicas
from pmap_compat._events import emit
from pmap_compat._jax import hooks
from pmap_compat._map import api, options
from pmap_compat._patch.ledger import Ledger
from pmap_compat._renames import RENAMES

_OPTION = "jax_pmap_shmap_merge"

# Libraries import it to register rules for it. No jaxpr holds it any more, so those never run.
_xla_pmap_p = Primitive("xla_pmap")
_xla_pmap_p.multiple_results = True


def restore_functions(ledger: Ledger) -> None:
    stock = jax.pmap
    ledger.set(jax, "pmap", api.pmap)
    for function in (replicas.device_put_replicated, replicas.device_put_sharded):
        ledger.set(jax, function.__name__, _announced(function))
    if holders := _modules_holding(stock):
        warnings.warn(
            f"pmap_compat.install() came after these modules imported jax.pmap by name, so they "
            f"keep the stock one: {', '.join(holders)}. Call install() before importing them, or "
            "start the program with `pmap-compat run`.",
            stacklevel=2,
        )


def _announced(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def announced(*args: Any, **kwargs: Any) -> Any:
        emit("removed-name", f"jax.{function.__name__}")
        return function(*args, **kwargs)

    return announced


def _modules_holding(function: Any) -> list[str]:
    holders = []
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "jax":
            # Not vars(): that would load a lazy module.
            namespace = ModuleType.__getattribute__(module, "__dict__")
            if any(value is function for value in list(namespace.values())):
                holders.append(name)
    return sorted(holders)


def restore_primitive(ledger: Ledger) -> None:
    for module in ("jax.interpreters.pxla", "jax.extend.core.primitives"):
        serve(ledger, module, {"xla_pmap_p": lambda: _xla_pmap_p})


def restore_option(ledger: Ledger) -> None:
    def read(_: Any) -> bool:
        emit("removed-name", _OPTION)
        return False

    ledger.set(hooks.option_table(), _OPTION, hooks.FixedOption(False, on_update=read))
    ledger.set(type(jax.config), _OPTION, property(read))


def restore_aliases(ledger: Ledger) -> None:
    by_module: dict[str, dict[str, Callable[[], Any]]] = {}
    for old, new in RENAMES.items():
        module, _, name = old.rpartition(".")
        by_module.setdefault(module, {})[name] = functools.partial(_resolve, new)
    for module, names in by_module.items():
        serve(ledger, module, names)


def _resolve(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    return getattr(importlib.import_module(module), name)


def oversubscribe_by_default(ledger: Ledger) -> None:
    ledger.set(options.defaults, "oversubscribe", True)


def serve(
    ledger: Ledger, module_name: str, names: dict[str, Callable[[], Any]], replace: bool = False
) -> None:
    """Answer for `names` where the module no longer does; with `replace`, even where it does."""
    module = importlib.import_module(module_name)
    original = vars(module).get("__getattr__")
    for name in names.keys() & vars(module).keys() if replace else ():
        ledger.set(module, name, names[name]())

    def __getattr__(name: str) -> Any:
        try:
            if original is None or (replace and name in names):
                raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
            return original(name)
        except AttributeError:
            if name not in names:
                raise
        value = names[name]()
        emit("removed-name", f"{module_name}.{name}")
        return value

    # JAX's own deprecation warnings must still point at the user's line. In looking for that line,
    # `warnings` passes over just those frames whose file name has these words.
    file = f"{__file__} (transparent, like importlib._bootstrap)"
    __getattr__.__code__ = __getattr__.__code__.replace(co_filename=file)
    ledger.set(module, "__getattr__", __getattr__)
