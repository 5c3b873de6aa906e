"""The arguments of `pmap` itself, checked and made hashable."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
import operator
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax

from pmap_compat._jax.types import PyTree, PyTreeDef


@dataclasses.dataclass
class _Defaults:
    oversubscribe: bool = False
    rows_at_once: int | None = None


defaults = _Defaults()  # Only install() changes these.


class AxesTree(NamedTuple):
    """`in_axes` or `out_axes`, flattened with None as a leaf."""

    leaves: tuple[int | None, ...]
    structure: PyTreeDef

    @property
    def tree(self) -> PyTree:
        return self.structure.unflatten(self.leaves)


class Options(NamedTuple):
    axis_name: Hashable | None
    in_axes: AxesTree
    out_axes: AxesTree
    static: tuple[int, ...]
    donated: tuple[int, ...]
    devices: Any
    backend: Any
    axis_size: int | None
    oversubscribe: bool
    rows_at_once: int | None = None  # Older pickles lack it.

    def as_keywords(self) -> dict[str, Any]:
        return {
            "axis_name": self.axis_name,
            "in_axes": self.in_axes.tree,
            "out_axes": self.out_axes.tree,
            "static_broadcasted_argnums": self.static,
            "devices": self.devices,
            "backend": self.backend,
            "axis_size": self.axis_size,
            "donate_argnums": self.donated,
        }


def parse(
    fun: Any,
    axis_name: Hashable | None,
    oversubscribe: bool,
    rows_at_once: int | None,
    *,
    in_axes: PyTree,
    out_axes: PyTree,
    static_broadcasted_argnums: int | Iterable[int],
    devices: Any,
    backend: Any,
    axis_size: int | None,
    donate_argnums: int | Iterable[int],
) -> Options:
    if isinstance(fun, staticmethod) or not callable(fun):
        raise TypeError(f"pmap: expected a callable value for `fun`, but got {fun!r}.")
    if inspect.isgeneratorfunction(fun):
        raise TypeError(f"pmap: `fun` must return its results, but {fun!r} is a generator.")
    try:
        hash(axis_name)
    except TypeError:
        raise TypeError(
            f"pmap: `axis_name` must be hashable, such as a string, but got {axis_name!r}."
        ) from None
    static = _argnums(static_broadcasted_argnums, "static_broadcasted_argnums")
    donated = _argnums(donate_argnums, "donate_argnums")
    if both := set(static) & set(donated):
        raise ValueError(
            f"pmap: arguments {sorted(both)} are in both `static_broadcasted_argnums` and "
            "`donate_argnums`. A static argument has no buffer to donate; remove it from one."
        )
    return Options(
        axis_name,
        _axes(in_axes, "in_axes"),
        _axes(out_axes, "out_axes"),
        static,
        donated,
        # Checked at the first call, as the legacy engine did: modules define pmaps on import.
        tuple(devices) if isinstance(devices, Iterable) else devices,
        backend,
        axis_size,
        bool(oversubscribe) or defaults.oversubscribe,
        checked_rows_at_once(rows_at_once, "pmap") or defaults.rows_at_once,
    )


def checked_rows_at_once(rows: Any, caller: str) -> int | None:
    if rows is None:
        return None
    if isinstance(rows, bool) or not isinstance(rows, numbers.Integral):
        raise TypeError(f"{caller}: `rows_at_once` must be an int or None, but got {rows!r}.")
    if rows < 1:
        raise ValueError(
            f"{caller}: `rows_at_once` must be at least 1, but got {rows}. Leave it out to run as "
            "many rows at once as fit in memory."
        )
    return int(rows)


def is_none(value: Any) -> bool:
    return value is None


def _axes(axes: PyTree, argument: str) -> AxesTree:
    leaves, structure = jax.tree_util.tree_flatten(axes, is_leaf=is_none)
    if not all(axis is None or type(axis) is int for axis in leaves):
        raise TypeError(
            f"pmap: `{argument}` must be an int, None, or a pytree of those, but got {axes!r}."
        )
    return AxesTree(tuple(leaves), structure)


def _argnums(given: Any, argument: str) -> tuple[int, ...]:
    """Negative numbers match no argument, as in the legacy engine."""
    try:
        listed = given if isinstance(given, Iterable) else (given,)
        return tuple(sorted({n for n in map(operator.index, listed) if n >= 0}))
    except TypeError:
        raise TypeError(
            f"pmap: `{argument}` must be an int or a sequence of ints, but got {given!r}."
        ) from None
