"""What the engine's trace of one call says about a mapped function."""

from __future__ import annotations

import json
import os
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from pmap_compat import _events
from pmap_compat._jax import weak_types
from pmap_compat._jax.types import Equation, Jaxpr
from pmap_compat._map import pmap
from pmap_compat._map.trace import contents, operations, variation
from pmap_compat._map.trace.arguments import positional_names
from pmap_compat._map.trace.traces import RowCall, Trace
from pmap_compat._observers import Map
from pmap_compat._roles.trees import name_of
from pmap_compat._tools.migrate.facts import Leaf, Signature
from pmap_compat._tools.trace.flow import path_key
from pmap_compat._tools.trace.identity import identify, map_of

_PLUMBING = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (jax, _events))


def traced(map: Map, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[RowCall, Trace]:
    """A map that has been called in this way is not traced again."""
    calls = pmap(map.fun, **map.options)._calls
    row = calls.row(args, kwargs)
    return row, calls.traces.get(row)


def signature(row: RowCall, trace: Trace, result: Any) -> Signature:
    body, arguments = trace.body, row.arguments
    return Signature(
        rows=body.axis.local_size,
        inputs=_leaves(arguments.tree, body.in_axes),
        outputs=_leaves(result, body.out_axes),
        sources=variation.sources(body),
        positional=len(arguments.tree[0]),
        static=sorted(arguments.statics),
        donated=list(row.options.donated),
        has_inner_maps=bool(contents.of_body(body).maps),
        has_weak_reduction=weak_types.has_weak_reduction(body.jaxpr),
    )


def _leaves(tree: Any, axes: Sequence[int | None]) -> list[Leaf]:
    paths = (path for path, _ in jax.tree_util.tree_leaves_with_path(tree))
    return [
        Leaf(tuple(path_key(name_of(key)) for key in path), axis, tuple(map(str, path)))
        for path, axis in zip(paths, axes)
    ]


def collectives(jaxpr: Jaxpr) -> Iterator[tuple[str, str, int]]:
    """The primitive, the file and the line of each."""
    for equation in jaxpr.eqns:
        if operations.axis_names(equation):
            yield equation.primitive.name, *place(equation)
        for inner in contents.inner_jaxprs(equation):
            yield from collectives(inner)


def place(equation: Equation) -> tuple[str, int]:
    """The nearest line outside JAX that led to it."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    places = ((frame.file_name, frame.line_num) for frame in frames)
    return next((p for p in places if not p[0].startswith(_PLUMBING)), ("<unknown>", 0))


def nest(map: Map) -> list[Map]:
    """The maps of `pmap(pmap(f))`, from the outermost on."""
    maps = [map]
    while inner := map_of(maps[-1].fun):
        maps.append(inner)
    return maps


def description(map: Map) -> dict[str, Any]:
    """The fields of a `Mapped` that need no call, as JSON."""
    maps = nest(map)
    function, file, line = identify(fun := maps[-1].fun)
    return {
        "function": function,
        "file": file,
        "line": line,
        "mapped_at": map.site,
        "parameters": positional_names(fun),
        "is_plain": _is_plain(fun),
        "levels": [_options_as_source(level) for level in maps],
        "spans_processes": jax.process_count() > 1,
    }


def _options_as_source(map: Map) -> dict[str, str]:
    """Those that are not the defaults."""
    defaults = {"in_axes": 0, "out_axes": 0, "static_broadcasted_argnums": (), "donate_argnums": ()}
    names = "axis_name", *defaults, "backend", "axis_size"
    values = {name: map.options.get(name, defaults.get(name)) for name in names}
    source = {name: repr(x) for name, x in values.items() if x != defaults.get(name)}
    if isinstance(name := values["axis_name"], str):
        source["axis_name"] = json.dumps(name, ensure_ascii=False)
    if (devices := map.options.get("devices")) is not None:
        platform = devices[0].platform
        backend = "" if platform == jax.default_backend() else json.dumps(platform)
        positions = [jax.devices(platform).index(device) for device in devices]
        source["devices"] = f"[jax.devices({backend})[i] for i in {positions}]"
    return source


def _is_plain(fun: Any) -> bool:
    """Whether its own name means all of `fun`, and not just what it wraps."""
    module = sys.modules.get(getattr(fun, "__module__", None) or "")
    if getattr(module, identify(fun).name, None) is fun:
        return True
    if not isinstance(fun, types.FunctionType) or hasattr(fun, "__wrapped__"):
        return False
    scope, _, name = fun.__qualname__.rpartition(".")
    bound = fun.__globals__.get(name, fun)
    if mapped := map_of(bound):  # under a pmap decorator, which goes
        bound = nest(mapped)[-1].fun
    return name.isidentifier() and (scope.endswith("<locals>") if scope else bound is fun)
