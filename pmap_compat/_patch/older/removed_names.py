"""Names, modules and the attributes of classes."""

from __future__ import annotations

import functools
import importlib
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import jax

from pmap_compat._jax import old_homes
from pmap_compat._older import Entry, Kind
from pmap_compat._older.restored import UNEXPORTED
from pmap_compat._patch.ledger import Ledger
from pmap_compat._patch.older import attributes, callers, pickles, stand_ins
from pmap_compat._patch.serving import Supplier, add_module, refuse_modules, serve

# `install` puts these in place by patches of their own.
_PATCHED_APART = (
    "jax.device_put_replicated",
    "jax.device_put_sharded",
    "jax.sharding.PmapSharding",
)
_SOURCES: dict[str, Supplier] = {
    "jax._src.prng": pickles.old_key_module,
    "jax.tools.colab_tpu": lambda: stand_ins.COLAB_TPU,
    "jaxlib.xla_extension.pmap_lib": lambda: stand_ins.PMAP_LIB,
    "jaxlib.xla_extension.pytree": lambda: old_homes.unexported("jaxlib.xla_extension.pytree"),
}


def restore(entries: Iterable[Entry], ledger: Ledger) -> None:
    by_module: defaultdict[str, dict[str, Supplier]] = defaultdict(dict)
    for entry in sorted(entries, key=lambda entry: entry.name):
        owner, _, last = entry.name.rpartition(".")
        if entry.kind is Kind.MODULE:
            source = _supplier(entry) if entry.moved_to else _SOURCES.get(entry.name)
            add_module(ledger, entry.name, source)
            if entry.name == "jax._src.prng":
                pickles.accept_old_state(ledger)
        elif entry.name == "jax.config.config":
            # The object stays the attribute of `jax`, and the module is only for imports.
            add_module(ledger, "jax.config", lambda: jax.config)
            attributes.add(ledger, type(jax.config), last, property(lambda config: config))
        elif entry.kind is Kind.ATTRIBUTE:
            attributes.restore(ledger, entry.name)
        elif entry.kind is Kind.NAME and entry.name not in _PATCHED_APART:
            by_module[owner][last] = _supplier(entry)
    for module, names in by_module.items():
        serve(ledger, module, names)


def explain(entries: Iterable[Entry], ledger: Ledger) -> None:
    """Make the errors for these names and modules say when each went, and what to do."""
    by_module: defaultdict[str, dict[str, str]] = defaultdict(dict)
    modules = {}
    for entry in entries:
        owner, _, last = entry.name.rpartition(".")
        if entry.kind is Kind.MODULE:
            modules[entry.name] = entry.explanation
        if entry.kind in (Kind.NAME, Kind.MODULE) and owner != "jax.config":
            by_module[owner][last] = entry.explanation
    refuse_modules(ledger, modules)
    for module, refusals in by_module.items():
        if module not in modules or module in sys.modules:
            serve(ledger, module, {}, refusals=refusals)


def _supplier(entry: Entry) -> Supplier:
    if entry.moved_to:
        return functools.partial(resolve, entry.moved_to)
    if entry.name in UNEXPORTED:
        return functools.partial(old_homes.unexported, entry.name)
    return stand_ins.supplier(entry.name)


def resolve(dotted: str) -> Any:
    """What a dotted name means now, so that an old name follows whoever patches the new one."""
    parent, _, name = dotted.rpartition(".")
    if parent and hasattr(owner := importlib.import_module(parent), name):
        return callers.as_the_program_sees(owner, name)
    return importlib.import_module(dotted)
