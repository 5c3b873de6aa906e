"""Primitives whose parameters cannot be cache keys, as those of Equinox 0.11 and 0.12 cannot.

JAX has two caches that are keyed by an equation's parameters. Such an equation goes past both.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pmap_compat._jax import VERSION, older
from pmap_compat._patch.ledger import Ledger


def restore(ledger: Ledger) -> None:
    if VERSION < (0, 10, 2):  # The caches had other forms, and JAX's own error is clear.
        return
    ledger.wrap(older.abstract_evaluation_cache(), _evaluate)
    key_class = older.lowering_key_class()
    create = key_class.__new__

    def create_key(cls: type, *args: Any, **fields: Any) -> Any:
        try:
            hash(fields.get("params"))
        except TypeError:
            fields["params"] = (("unlike any other", object()),)
        return create(cls, *args, **fields)

    ledger.set(key_class, "__new__", staticmethod(create_key))


def _evaluate(cached: Callable[..., Any], primitive: Any, /, *avals: Any, **params: Any) -> Any:
    try:
        return cached(primitive, *avals, **params)
    except TypeError as error:
        if not str(error).startswith(("unhashable type", "cannot create weak reference")):
            raise
    return primitive.abstract_eval(*avals, **params)
