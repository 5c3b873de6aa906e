"""Where an array would be committed on stock JAX, kept while a run-time report listens.

Under `install()` an operation on a pmap output gives an uncommitted array. On stock JAX the result
stays on the map's devices, and may then clash with whatever it meets.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

import jax

from pmap_compat._jax.types import Device, Sharding, Value


class Inherited(NamedTuple):
    devices: tuple[Device, ...]
    sharding: Sharding | None  # None if it is unknown


_inherited: dict[int, Inherited] = {}


def inherit(array: jax.Array, place: Inherited) -> None:
    if id(array) not in _inherited:
        weakref.finalize(array, _inherited.pop, id(array), None).atexit = False
    _inherited[id(array)] = place


def inherited(array: Value) -> Inherited | None:
    return _inherited.get(id(array))


def stock_sharding(array: jax.Array) -> Sharding | None:
    """None if stock JAX would leave the array free to move, or if its place there is unknown."""
    if place := inherited(array):
        return place.sharding
    return array.sharding if array.committed else None
