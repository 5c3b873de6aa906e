"""The facts about one call that its `shard_map` form needs: names, mesh, and each leaf's axes."""

from __future__ import annotations

import itertools
import keyword
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from pmap_compat._map import devices, survey
from pmap_compat._map.arguments import positional_names
from pmap_compat._map.body import UNNAMED, Body
from pmap_compat._map.function import PmapFunction
from pmap_compat._map.trace import function_name

# For each level of nesting, where its axis is in the whole array.
Placement = tuple[int | None, ...]

_RESERVED = {"jax", "jnp", "np", "Mesh", "NamedSharding", "P", "functools", "multihost_utils"}
_RESERVED |= {"mesh", "result", "per_device", "mapped", "per_leaf", "in_specs", "out_specs"}
_RESERVED |= {"structure", "zip"}


class Value(NamedTuple):
    name: str
    leaves: list[Placement]
    is_array: bool = False
    is_static: bool = False
    keyword: str | None = None


class Outline(NamedTuple):
    function: str
    axis_names: tuple[str, ...]
    sizes: tuple[int, ...]
    devices: tuple[Any, ...]
    arguments: list[Value]
    donated: tuple[int, ...]
    results: list[Value]  # one for each element, if the result is a plain tuple
    is_tuple: bool


def of_call(f: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Outline:
    if not isinstance(f, PmapFunction):
        raise TypeError(
            f"explain: `f` must come from pmap_compat.pmap, or from jax.pmap under install(), but "
            f"is {f!r}."
        )
    call = f._calls.arguments(args, kwargs)
    trace = f._calls.trace(call)
    fun, bodies = _levels(f, trace.body)
    name = _identifiers([function_name(fun)], "fun", _RESERVED)[0]
    layout = devices.layout(trace.body)
    sizes = tuple(body.axis.size for body in bodies)
    if layout.spread.depth > 1 or layout.spread.copies * sizes[0] < math.prod(sizes):
        raise ValueError(
            f"explain: {name} has more rows than devices, which shard_map alone cannot express. "
            "Map over the devices, and over each device's rows with jax.vmap; then explain that."
        )
    if trace.closed_over:
        raise ValueError("explain: call it outside jit, grad and vmap.")
    inputs = iter(_placements([body.in_axes for body in bodies]))
    outputs = iter(_placements([body.out_axes for body in bodies]))
    positional, keywords = call.structure.children()
    known = positional_names(fun)
    wanted = [known[i] if i < len(known) else "" for i in range(len(args))] + sorted(kwargs)
    taken = _RESERVED | {name, f"{name}_jitted", f"{name}_sharded"}
    names = _identifiers(wanted, "arg", taken)
    if names[len(args) :] != sorted(kwargs):
        raise ValueError(
            f"explain: rename the keyword arguments {sorted(kwargs)}, or pass by position."
        )
    arguments = [
        _value(names[i], tree, inputs)._replace(
            is_static=i in call.statics, keyword=names[i] if i >= len(args) else None
        )
        for i, tree in enumerate([*positional.children(), *keywords.children()])
    ]
    structure = trace.out_structure
    is_tuple = structure.node_data() is not None and structure.node_data()[0] is tuple
    parts = structure.children() if is_tuple else [structure]
    results = [
        _value(f"result[{i}]" if is_tuple else "result", tree, outputs)
        for i, tree in enumerate(parts)
    ]
    donated = tuple(i for i in f._calls.options.donated if i < len(args))
    if not layout.spans_processes:
        sizes = (trace.body.axis.local_size, *sizes[1:])
        if (
            sizes[0] != bodies[0].axis.size
            and bodies[0].axis.name in survey.of_body(bodies[0]).axes
        ):
            raise ValueError(
                "explain: on several processes, axis_index needs a collective beside it."
            )
    return Outline(
        name, _axis_names(bodies), sizes, layout.devices, arguments, donated, results, is_tuple
    )


def _levels(f: PmapFunction, body: Body) -> tuple[Any, list[Body]]:
    """The innermost function, and the body of each pmap directly around it."""
    bodies, fun = [body], f._fun
    while isinstance(fun, PmapFunction):
        (inner,) = survey.of_body(bodies[-1]).maps
        if len(inner.in_axes) != len(body.in_axes):
            raise ValueError("explain: make the inner pmap's static arguments static outside too.")
        bodies.append(inner)
        fun = fun._fun
    if inside := survey.of_body(bodies[-1]).maps:
        raise ValueError(
            f"explain: {bodies[-1].name} calls the pmapped {inside[0].name} inside its body, which "
            "has no shard_map form until the body changes. Write it as pmap(pmap(f)), or replace "
            "the inner pmap with jax.vmap under the same axis_name."
        )
    return fun, bodies


def _placements(levels: Sequence[Sequence[int | None]]) -> list[Placement]:
    """An inner map counts its axis in a row of the outer one; a spec counts in the whole array."""
    found = []
    for axes in zip(*levels):
        placement: list[int | None] = []
        for axis in axes:
            free = (position for position in itertools.count() if position not in placement)
            placement.append(None if axis is None else next(itertools.islice(free, axis, None)))
        found.append(tuple(placement))
    return found


def _value(name: str, tree: Any, placements: Iterable[Placement]) -> Value:
    leaves = list(itertools.islice(placements, tree.num_leaves))
    return Value(
        name, leaves, is_array=tree.num_leaves == 1 and jax.tree_util.treedef_is_leaf(tree)
    )


def _axis_names(bodies: Sequence[Body]) -> tuple[str, ...]:
    names: list[str] = []
    given = [body.axis.name for body in bodies]
    for level, name in enumerate(given):
        is_plain = type(name) is str and name.isascii() and name.isprintable() and name != ""
        if name == UNNAMED or name in given[level + 1 :]:
            is_plain = False
        elif not is_plain and name in survey.of_body(bodies[-1]).axes:
            raise ValueError(
                f"explain: a mesh axis must be named by a plain ASCII string, but axis_name is "
                f"{name!r}. Rename it, in the collectives too."
            )
        spare = (f"axis{n}" for n in itertools.count(level) if f"axis{n}" not in [*given, *names])
        names.append(str(name) if is_plain else next(spare))
    return tuple(names)


def _identifiers(wanted: Sequence[str], default: str, taken: set[str]) -> list[str]:
    names: list[str] = []
    for i, name in enumerate(wanted):
        if not name.isidentifier() or keyword.iskeyword(name):
            name = default if len(wanted) == 1 else f"{default}{i}"
        while name in taken or name in names:
            name += "_"
        names.append(name)
    return names
