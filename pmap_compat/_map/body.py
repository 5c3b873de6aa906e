"""A map, as a jaxpr for one row under a named axis. It knows nothing of meshes."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from pmap_compat._arrays.layout import Device
from pmap_compat._arrays.leaves import abstractify, is_traced
from pmap_compat._arrays.transfer import plain_aval
from pmap_compat._jax import tracing

_Value = TypeVar("_Value")
Axes = tuple[int | None, ...]

# The name of an axis that the user left unnamed. With several processes every body binds it too,
# which tells an inner pmap that it is one.
UNNAMED = "<pmap>"


class Axis(NamedTuple):
    name: Hashable
    size: int  # over all processes
    local_size: int
    devices: tuple[Device, ...] | None
    backend: Any
    platform: str
    size_was_given: bool
    oversubscribe: bool
    source: str  # the argument that gave the size, for error messages

    def bindings(self) -> list[tuple[Hashable, int]]:
        marker = [(UNNAMED, 1)] if self.name != UNNAMED and jax.process_count() > 1 else []
        return [*marker, (self.name, self.size)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Body:
    name: str
    axis: Axis
    jaxpr: Any
    in_axes: Axes
    out_axes: Axes
    _memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    _lock: Any = dataclasses.field(default_factory=threading.RLock)

    def __repr__(self) -> str:
        return (
            f"{self.name}(axis_name={self.axis.name!r}, axis_size={self.axis.size}, "
            f"in_axes={self.in_axes}, out_axes={self.out_axes})\n{self.jaxpr}"
        )

    def __call__(self, *row: Any) -> list[Any]:
        """Evaluate one row, under a trace that binds the axis."""
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *row)

    @property
    def in_avals(self) -> list[Any]:
        """With this process's rows stacked, like `out_avals`."""
        return self._stacked(self.jaxpr.in_avals, self.in_axes)

    @property
    def out_avals(self) -> list[Any]:
        return self._stacked(self.jaxpr.out_avals, self.out_axes)

    def memo(self, key: Hashable, build: Callable[[], _Value]) -> _Value:
        """Keep something derived from this body, such as an executable, as long as the body."""
        if key not in self._memo:
            with self._lock:
                if key not in self._memo:
                    self._memo[key] = build()
        return self._memo[key]

    def derive(
        self, fun: Callable[..., Any], avals: Sequence[Any], in_axes: Sequence[int | None]
    ) -> Body:
        """Another map over the same axis. `fun(*row)` returns its results and their out_axes."""
        out_axes: list[int | None] = []

        def results_only(*row: Any) -> Any:
            results, out_axes[:] = fun(*row)
            return results

        jaxpr = trace_row(results_only, self.axis, *map(struct, avals))
        return Body(self.name, self.axis, jaxpr, tuple(in_axes), tuple(out_axes))

    def _stacked(self, avals: Sequence[Any], axes: Axes) -> list[Any]:
        return [
            plain_aval(
                with_axis(aval.shape, axis, self.axis.local_size), aval.dtype, aval.weak_type
            )
            for aval, axis in zip(avals, axes)
        ]


def with_axis(shape: tuple[int, ...], axis: int | None, size: int) -> tuple[int, ...]:
    return shape if axis is None else (*shape[:axis], size, *shape[axis:])


def without_axis(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return shape if axis is None else (*shape[:axis], *shape[axis + 1 :])


def struct(aval: Any, shape: tuple[int, ...] | None = None, sharding: Any = None) -> Any:
    """A type without its mesh: with it, one signature would trace once per placement."""
    shape = aval.shape if shape is None else shape
    return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def trace_row(fun: Callable[..., Any], axis: Axis, *args: Any, **kwargs: Any) -> Any:
    with tracing.without_mesh():
        return jax.make_jaxpr(fun, axis_env=axis.bindings())(*args, **kwargs)


def lift_tracers(jaxpr: Any, axis: Axis) -> tuple[Any, list[Any]]:
    """Make leading arguments of the enclosing transformations' values that `jaxpr` closes over."""
    tracers = [const for const in jaxpr.consts if is_traced(const)]
    if not tracers:
        return jaxpr, []

    def lifted(closed_over: list[Any], *row: Any) -> list[Any]:
        remaining = iter(closed_over)
        consts = [next(remaining) if is_traced(const) else const for const in jaxpr.consts]
        return jax.core.eval_jaxpr(jaxpr.jaxpr, consts, *row)

    types = [struct(abstractify(tracer)) for tracer in tracers]
    return trace_row(lifted, axis, types, *map(struct, jaxpr.in_avals)), tracers
