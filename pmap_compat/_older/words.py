"""Shorthand for the lists of dotted names in this package."""

from __future__ import annotations


def within(owner: str, names: str) -> list[str]:
    """`within("jax", "jit vmap")` is `["jax.jit", "jax.vmap"]`."""
    return [f"{owner}.{name}" for name in names.split()]
