"""Options that are gone, and options whose default has changed."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import jax

from pmap_compat._events import emit
from pmap_compat._jax import old_homes
from pmap_compat._older import Entry, Kind
from pmap_compat._older.behaviours import SWITCHED_ON
from pmap_compat._older.restored import FIXED_OPTIONS
from pmap_compat._patch.ledger import Ledger

# With the other value of these, a program would see something that it does not get.
_CONSEQUENCES = {
    "jax_dynamic_shapes": "shapes stay static",
    "jax_pmap_no_rank_reduction": "each shard of an output keeps the mapped axis, of length 1",
}


def restore(entries: Iterable[Entry], ledger: Ledger) -> None:
    for entry in entries:
        option = entry.name.removesuffix(" is off")
        if entry.kind is Kind.OPTION:
            _add_fixed(ledger, option)
        elif option in SWITCHED_ON:
            switch_off(ledger, option)


def _add_fixed(ledger: Ledger, name: str) -> None:
    holders, descriptions = old_homes.option_tables()
    # Where JAX still has that one, it would report an engine that programs do not get.
    if name in holders and name != "jax_pmap_shmap_merge":
        return
    value = FIXED_OPTIONS[name]

    def read(config: object) -> object:
        emit("removed-name", name)
        return value

    def update(wanted: object) -> None:
        emit("removed-name", name)
        if wanted != value and name in _CONSEQUENCES:
            message = f"{name}={wanted} has no effect on this JAX: {_CONSEQUENCES[name]}."
            warnings.warn(message, stacklevel=3)

    ledger.set(holders, name, old_homes.OptionHolder(value, update))
    ledger.set(type(jax.config), name, property(read))
    if name not in descriptions:
        usage = f"Restored by pmap_compat. It always reads {value}."
        ledger.set(descriptions, name, (type(value), (), {"help": usage}))
        ledger.on_undo(lambda: _remove_flag(name))
        if jax.config.use_absl:  # JAX has defined its flags already.
            flags = sys.modules["absl.flags"]
            (flags.DEFINE_bool if type(value) is bool else flags.DEFINE_string)(name, value, usage)


def add_settable(ledger: Ledger, name: str, default: object) -> old_homes.OptionHolder:
    """Make a restored option one that the program can change. Its `value` is the setting."""
    holder: old_homes.OptionHolder = old_homes.OptionHolder(
        default, lambda new: setattr(holder, "value", new)
    )
    ledger.set(old_homes.option_tables()[0], name, holder)
    ledger.set(type(jax.config), name, property(lambda config: holder.value))
    return holder


def _absl_flag(name: str) -> Any:
    if jax.config.use_absl and name in (flags := sys.modules["absl.flags"].FLAGS):
        return flags[name]
    return None


def _remove_flag(name: str) -> None:
    if _absl_flag(name) is not None:
        delattr(sys.modules["absl.flags"].FLAGS, name)


def switch_off(ledger: Ledger, name: str) -> None:
    """Go back to the old default, unless the user has chosen a value, or chooses one later."""
    is_chosen = name.upper() in os.environ or getattr(_absl_flag(name), "present", False)
    if is_chosen or not jax.config.values.get(name):
        return
    later_choices: list[object] = []
    jax.config.update(name, False)
    ledger.on_undo(lambda: None if later_choices else jax.config.update(name, True))
    ledger.on_undo(old_homes.watch_option(name, later_choices.append))
