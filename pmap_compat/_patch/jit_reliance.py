"""Telling the run-time report where a `jit` call relies on outputs being free to move."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from pmap_compat import _events
from pmap_compat._arrays import provenance
from pmap_compat._arrays.leaves import is_concrete, is_output
from pmap_compat._arrays.transfer import equivalent
from pmap_compat._jax import hooks
from pmap_compat._jax.buffers import has_explicit_axes
from pmap_compat._jax.types import Jaxpr, Sharding

_stock_results: weakref.WeakKeyDictionary[Jaxpr, dict[Any, list[Sharding | None]]]
_stock_results = weakref.WeakKeyDictionary()


def jit_call(stock: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
    returned = stock(*args, **params)
    if _events.listeners:
        results, executable, *_ = returned
        _check_devices(executable, params["jaxpr"], args, results)
        for x, wanted, donated in zip(args, params["in_shardings"], params["donated_invars"]):
            if is_output(x):
                _check_output(x, wanted, donated)
    return returned


def _check_devices(
    executable: Any, jaxpr: Jaxpr, args: Sequence[Any], results: Sequence[Any]
) -> None:
    """Report a call whose arguments stock JAX would find on incompatible devices or meshes."""
    mapped, others, size, meets_explicit = set(), set(), 0, False
    for x in filter(is_concrete, args):
        devices = hooks.device_order(x.sharding)
        if (inherited := provenance.inherited(x)) or is_output(x):
            mapped.add(inherited.devices if inherited else devices)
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
        shardings = tuple(provenance.stock_sharding(x) if is_concrete(x) else None for x in args)
        known = _stock_results.setdefault(jaxpr, {})
        if shardings not in known:
            known[shardings] = _compile_as_stock(jaxpr, shardings)
        for result, sharding in zip(results, known[shardings]):
            if is_concrete(result):
                provenance.inherit(result, provenance.Inherited(devices, sharding))


def _compile_as_stock(jaxpr: Jaxpr, shardings: Sequence[Sharding | None]) -> list[Sharding | None]:
    """Where stock JAX would put the results, which only its compiler knows."""
    types = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)
        for aval, sharding in zip(jaxpr.in_avals, shardings)
    ]
    try:
        return list(jax.jit(jaxpr_as_fun(jaxpr)).lower(*types).compile().output_shardings)
    except (ValueError, TypeError, NotImplementedError, jax.errors.JaxRuntimeError):
        return [None] * len(jaxpr.out_avals)


def _check_output(x: jax.Array, wanted: Any, donated: bool) -> None:
    if x.is_deleted():
        return
    if donated:
        _events.emit("legacy-semantics", "a pmap output that survives donation to jit", x.nbytes)
    elif isinstance(wanted, jax.sharding.Sharding) and not equivalent(x.sharding, wanted, x.ndim):
        _events.emit("mixed-placement", "a pmap output that jit's in_shardings move", x.nbytes)
