"""`jax.pmap` and the two functions that went with it."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from pmap_compat._arrays import replicas
from pmap_compat._events import emit
from pmap_compat._map import api, options
from pmap_compat._patch.ledger import Ledger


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


def oversubscribe_by_default(ledger: Ledger) -> None:
    ledger.set(options.defaults, "oversubscribe", True)
