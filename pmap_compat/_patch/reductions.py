"""`psum`, `pmax` and `pmin` over a map's axis give a strong type, even of a Python scalar.

Today's keep a weak type, so that `bfloat16_array * psum(0.1, "i")` silently has fewer bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from pmap_compat._jax import hooks, tracing
from pmap_compat._jax.types import Value
from pmap_compat._map.trace.traces import running_maps
from pmap_compat._patch.ledger import Ledger


def restore(ledger: Ledger) -> None:
    for primitive in (lax.psum_p, lax.pmax_p, lax.pmin_p):
        ledger.wrap(hooks.Hook(primitive, "bind"), _with_strong_types)


def _with_strong_types(stock: Callable[..., Any], *operands: Value, **params: Any) -> Any:
    results = stock(*operands, **params)
    if not any(name in running_maps.get() for name in params.get("axes", ())):
        return results
    return jax.tree.map(
        lambda x: tracing.with_weak_type(x, False) if jax.typeof(x).weak_type else x, results
    )
