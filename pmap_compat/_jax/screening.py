"""Spotting misused donation before a cached launch, where the runtime would crash on it.

Up to JAX 0.10, a launch on several devices that is given a donated buffer, or that would donate one
of its other arguments, ends in a segmentation fault or a hang.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from pmap_compat._jax import VERSION
from pmap_compat._jax.buffers import ArrayImpl
from pmap_compat._jax.dispatch import flatten_as_launched


def is_needed(devices: int) -> bool:
    return VERSION < (0, 11) and devices > 1


def is_suspect(args: Sequence[Any], kwargs: dict[str, Any], donated: Sequence[int]) -> bool:
    """Whether the call has to go through our own checks, which name the argument."""
    arrays = _arrays((args, kwargs))
    if any(x.is_deleted() for x in arrays):
        return True
    if not donated or len(set(map(id, arrays))) == len(arrays):
        return False
    uses = collections.Counter(map(id, arrays))
    return any(uses[id(x)] > 1 for x in _arrays([a for i, a in enumerate(args) if i in donated]))


def _arrays(tree: Any) -> list[Any]:
    return [x for x in flatten_as_launched(tree)[0] if type(x) is ArrayImpl]
