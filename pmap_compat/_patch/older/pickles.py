"""What the pickles of older releases name, where today's JAX has it in another form."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from pmap_compat._jax import old_homes
from pmap_compat._patch.ledger import Ledger

_BFLOAT16: Any = np.dtype(jax.dtypes.bfloat16)
_BFLOAT16_STATE = _BFLOAT16.__reduce__()[2]


class _Generator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, type(old_homes.generators()["threefry2x32"]))


class PRNGImpl(metaclass=_Generator):
    """A pickled key spells out its generator. JAX has to get the registered object instead."""

    def __new__(cls, *fields: Any, **named: Any) -> Any:
        generators = old_homes.generators()
        built = type(generators["threefry2x32"])(*fields, **named)
        registered = generators.get(built.name)
        return registered if registered and registered.seed is built.seed else built


@functools.cache
def old_key_module() -> SimpleNamespace:
    """The names of `jax._src.prng`."""
    names = {name: value for part in old_homes.key_modules() for name, value in vars(part).items()}
    return SimpleNamespace(
        **names | {"PRNGImpl": PRNGImpl, "PRNGKeyArrayImpl": names["PRNGKeyArray"]}
    )


def accept_old_state(ledger: Ledger) -> None:
    ledger.wrap(old_homes.array_loader(), _load_array)
    ledger.set(old_homes.unexported("jax.random.PRNGKeyArray"), "__setstate__", _set_key_state)


def _load_array(stock: Callable[..., Any], create: Any, args: Any, data: Any, aval: dict) -> Any:
    # A `bfloat16` of 2023 has other flags, so JAX does not know it. Before NumPy 2.6, loading it
    # even overwrites the flags of NumPy's one object for that dtype.
    _BFLOAT16.__setstate__(_BFLOAT16_STATE)
    data = tuple(_BFLOAT16 if isinstance(x, type(_BFLOAT16)) else x for x in data)
    return stock(create, args, data, {k: v for k, v in aval.items() if k != "named_shape"})


def _set_key_state(key: Any, state: dict[str, Any]) -> None:
    """After `device_get`, an old key held a NumPy array, which the constructor converts."""
    type(key).__init__(key, state["_impl"], state["_base_array"])
    vars(key).update({name: value for name, value in state.items() if name != "_base_array"})


def unpickle_pspec(partitions: tuple[Any, ...], unreduced: Any, reduced: Any = ()) -> PartitionSpec:
    return PartitionSpec(*partitions, unreduced=frozenset(unreduced), reduced=frozenset(reduced))


def set_struct_state(struct: jax.ShapeDtypeStruct, state: tuple[None, dict[str, Any]]) -> None:
    """`__setstate__` for the slots of any release."""
    slots = state[1]
    if "sharding" in slots or "vma" in slots:
        sharding = slots.get("sharding", slots.get("_sharding"))
        keywords = {"sharding": sharding, "weak_type": slots.get("weak_type", False)}
        jax.ShapeDtypeStruct.__init__(struct, slots["shape"], slots["dtype"], **keywords)
    else:
        for name, value in slots.items():
            object.__setattr__(struct, name, value)
