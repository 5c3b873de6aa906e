"""Tracing the user's function for one signature."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from pmap_compat._arrays.leaves import abstractify
from pmap_compat._errors import describe
from pmap_compat._jax import tracing
from pmap_compat._map import devices, prefix
from pmap_compat._map.arguments import Arguments
from pmap_compat._map.body import Body, lift_tracers, struct, trace_row, without_axis
from pmap_compat._map.options import Options


class Trace(NamedTuple):
    body: Body
    closed_over: list[Any]  # tracers, which the body takes before the call's own leaves
    donated: tuple[bool, ...]
    out_structure: Any


is_in_body = contextvars.ContextVar("is_in_body", default=False)


def function_name(fun: Any) -> str:
    while isinstance(fun, functools.partial):
        fun = fun.func
    return str(getattr(fun, "__name__", type(fun).__name__))


def trace(fun: Callable[..., Any], options: Options, arguments: Arguments) -> Trace:
    in_axes = arguments.in_axes()
    axis = devices.mapped_axis(options, *arguments.mapped_size(in_axes))
    structure, statics = arguments.structure, arguments.statics
    outputs: list[Any] = []

    @functools.wraps(fun, updated=())
    def one_row(*groups: Any, **keyword_groups: Any) -> list[Any]:
        args, kwargs = structure.unflatten(jax.tree_util.tree_leaves((groups, keyword_groups)))
        token = is_in_body.set(True)
        try:
            result = fun(*(statics.get(i, arg) for i, arg in enumerate(args)), **kwargs)
        finally:
            is_in_body.reset(token)
        leaves, out_structure = jax.tree_util.tree_flatten(result)
        outputs[:] = out_structure, _out_axes(options, result, leaves)
        return leaves

    rows = (struct(v, without_axis(v.shape, a)) for v, a in zip(arguments.avals, in_axes))
    args, kwargs = arguments.tree
    groups = [_group(arg, rows) for arg in args]
    keyword_groups = {name: _group(kwargs[name], rows) for name in sorted(kwargs)}
    jaxpr, closed_over = lift_tracers(trace_row(one_row, axis, *groups, **keyword_groups), axis)
    if tracing.has_ordered_effects(jaxpr):
        raise ValueError(
            f"Ordered effects not supported in `pmap`: the rows of {function_name(fun)} run side "
            "by side. Remove `ordered=True` from its prints and callbacks."
        )
    out_structure, out_axes = outputs
    body = Body(function_name(fun), axis, jaxpr, (None,) * len(closed_over) + in_axes, out_axes)
    return Trace(
        body, closed_over, (False,) * len(closed_over) + arguments.donated(), out_structure
    )


def _group(argument: Any, rows: Iterator[Any]) -> Any:
    """An argument's types, in its place, so that JAX's tracing errors can name it.

    The user's own containers are rebuilt only around tracers, since some check what they hold.
    """
    size = jax.tree_util.tree_structure(argument).num_leaves
    return next(rows) if size == 1 else list(itertools.islice(rows, size))


def _out_axes(options: Options, result: Any, leaves: list[Any]) -> tuple[int | None, ...]:
    def name_of(path: tuple[Any, ...]) -> str:
        return "result" + jax.tree_util.keystr(path)

    def name(index: int) -> str:
        return name_of(jax.tree_util.tree_leaves_with_path(result)[index][0])

    axes = prefix.broadcast(options.out_axes.tree, result, "out_axes", name_of)
    for i, (axis, leaf) in enumerate(zip(axes, leaves)):
        try:
            rank = abstractify(leaf).ndim + 1
        except TypeError:
            raise TypeError(
                f"pmap: {name(i)} is of type {type(leaf).__name__}, which is not a valid JAX "
                "type. Return arrays, scalars, None, or pytrees of them."
            ) from None
        if axis is not None:
            if not -rank <= axis < rank:
                raise ValueError(
                    f"pmap: `out_axes` puts the mapped axis of {name(i)} ({describe(leaf)}) at "
                    f"{axis}, which is out of bounds. Choose an axis from {-rank} to {rank - 1}."
                )
            axes[i] = axis % rank
    return tuple(axes)
