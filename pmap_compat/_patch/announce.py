"""Telling the run-time report where a `jit` call relies on outputs being free to move."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pmap_compat import _events
from pmap_compat._arrays import provenance
from pmap_compat._arrays.layout import has_explicit_axes
from pmap_compat._arrays.leaves import is_concrete, is_key, is_output
from pmap_compat._arrays.transfer import equivalent
from pmap_compat._jax import hooks


def jit_call(stock: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
    returned = stock(*args, **params)
    if _events.listeners:
        results, executable, *_ = returned
        _check_devices(executable, args, results)
        for x, wanted, donated in zip(args, params["in_shardings"], params["donated_invars"]):
            if is_output(x):
                _check_output(x, wanted, donated)
    return returned


def _check_devices(executable: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    """Report a call whose arguments stock JAX would find on incompatible devices or meshes."""
    mapped, others, size, meets_explicit = set(), set(), 0, False
    for x in filter(is_concrete, args):
        devices = hooks.device_order(x.sharding)
        if inherited := devices if is_output(x) else provenance.inherited_devices(x):
            mapped.add(inherited)
            size += x.nbytes
        elif x.committed:
            others.add(devices)
            meets_explicit |= has_explicit_axes(x.sharding)
    if not mapped:
        return
    arrays = list(filter(is_concrete, results))
    if any(result.committed for result in arrays):
        others.add(hooks.executable_devices(executable))
    if len(mapped | others) > 1:
        _events.emit("mixed-placement", "a pmap output with arrays on other devices", size)
    elif meets_explicit:
        _events.emit("mixed-placement", "a pmap output with arrays on an Explicit mesh", size)
    elif not others:
        (devices,) = mapped
        for result in arrays:
            provenance.inherit(result, devices)


def _check_output(x: jax.Array, wanted: Any, donated: bool) -> None:
    if x.is_deleted():
        return
    if donated:
        _events.emit("legacy-semantics", "a pmap output that survives donation to jit", x.nbytes)
    elif isinstance(wanted, jax.sharding.Sharding) and not equivalent(x.sharding, wanted, x.ndim):
        _events.emit("mixed-placement", "a pmap output that jit's in_shardings move", x.nbytes)
    elif x.is_fully_replicated and _copies_differ(x):
        subject = "an out_axes=None result that differs between rows"
        _events.emit("legacy-semantics", subject, x.nbytes)


def _copies_differ(x: jax.Array) -> bool:
    data = jax.random.key_data(x) if is_key(x) else x
    return len({np.asarray(shard.data).tobytes() for shard in data.addressable_shards}) > 1
