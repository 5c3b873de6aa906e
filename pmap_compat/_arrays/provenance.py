"""Where an array would be committed on stock JAX, kept while a run-time report listens.

Under `install()` an operation on a pmap output gives an uncommitted array. On stock JAX the result
stays on the map's devices, and may then clash with whatever it meets.
"""

from __future__ import annotations

import weakref
from typing import Any

import jax

_inherited: dict[int, tuple[Any, ...]] = {}


def inherit(array: jax.Array, devices: tuple[Any, ...]) -> None:
    if id(array) not in _inherited:
        weakref.finalize(array, _inherited.pop, id(array), None).atexit = False
    _inherited[id(array)] = devices


def inherited_devices(array: Any) -> tuple[Any, ...] | None:
    return _inherited.get(id(array))
