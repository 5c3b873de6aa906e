"""The facts about one call of a map, found by tracing its function with public JAX alone."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core

from pmap_compat import _events, _observers
from pmap_compat._observers import Map
from pmap_compat._tools.trace.identity import identify, map_of

PyTree = Any
Device = Any
# For each level of nesting, where its axis is in the whole array.
Placement = tuple[int | None, ...]

_PLUMBING = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (jax, _events))


class NoPlainForm(ValueError):
    """The map cannot be written with `jit` or `shard_map` until its code changes."""


class Level(NamedTuple):
    axis_name: Hashable | None
    size: int  # over all the processes that take part


class Leaf(NamedTuple):
    row: jax.ShapeDtypeStruct  # as the function sees it
    placement: Placement


class Collective(NamedTuple):
    primitive: str
    file: str
    line: int


@dataclasses.dataclass(frozen=True)
class Body:
    """The innermost function of a nest, as a function of its dynamic leaves."""

    fun: Callable[..., Any]
    statics: dict[int, Any]  # by position
    structure: Any  # of (args, kwargs), with None for each static argument

    def arguments(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self.structure.unflatten(leaves)
        return [self.statics.get(i, arg) for i, arg in enumerate(args)], kwargs

    def __call__(self, *leaves: Any) -> PyTree:
        args, kwargs = self.arguments(leaves)
        return self.fun(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Survey:
    body: Body
    levels: tuple[Level, ...]  # the outermost first
    devices: tuple[Device, ...]  # in row order; fewer than the rows if oversubscribed
    donated: tuple[int, ...]
    inputs: list[Leaf]
    outputs: list[Leaf]
    out_structure: Any
    collectives: list[Collective]
    uses_axes: bool  # true also for `psum(1, name)`, which leaves no collective behind

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(level.size for level in self.levels)

    @property
    def is_oversubscribed(self) -> bool:
        return math.prod(self.sizes) > len(self.devices)

    @property
    def spans_processes(self) -> bool:
        return any(device.process_index != jax.process_index() for device in self.devices)


def static_positions(map: Map) -> tuple[int, ...]:
    return _positions(map.options.get("static_broadcasted_argnums", ()))


def split_arguments(map: Map, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[PyTree, Any]:
    """The dynamic arguments as `(args, kwargs)`, and the static ones by position."""
    statics = {i: args[i] for i in static_positions(map) if i < len(args)}
    return (tuple(None if i in statics else arg for i, arg in enumerate(args)), kwargs), statics


def survey(map: Map, args: Sequence[Any], kwargs: dict[str, Any]) -> Survey:
    """The arguments must be ones that the map accepts, or `jax.ShapeDtypeStruct`s like them."""
    maps = [map]
    while inner := map_of(maps[-1].fun):
        if static_positions(inner) != static_positions(map):
            raise NoPlainForm("make the same arguments static in the inner and the outer pmap.")
        maps.append(inner)
    dynamic, statics = split_arguments(map, args, kwargs)
    leaves, structure = jax.tree.flatten(dynamic)
    body = Body(maps[-1].fun, statics, structure)
    wholes = [jax.api_util.shaped_abstractify(leaf) for leaf in leaves]
    in_axes = zip(*(_in_axes(level, *dynamic) for level in maps))
    placements = [_placement(axes, whole.ndim) for axes, whole in zip(in_axes, wholes)]
    inputs = [Leaf(_row(whole, where), where) for whole, where in zip(wholes, placements)]
    rows = [leaf.row for leaf in inputs]

    processes = _devices_by_process(map)
    sizes = []
    for depth, level in enumerate(maps):
        mapped = (x.shape[at] for x, p in zip(wholes, placements) if (at := p[depth]) is not None)
        share = len(processes) if depth == 0 else 1
        sizes.append(next(mapped, 0) * share or level.options["axis_size"])
    levels = [Level(level.options.get("axis_name"), size) for level, size in zip(maps, sizes)]
    jaxpr, result = trace(body, levels, rows)
    if any(isinstance(const, jax.core.Tracer) for const in jaxpr.consts):
        raise NoPlainForm("call it outside jit, grad and vmap.")
    collectives = list(dict.fromkeys(_collectives(jaxpr.jaxpr, [name for name, _ in levels])))
    uses_axes = bool(collectives) or not _traces_unmapped(body, rows)

    each = math.prod(sizes) // len(processes)
    devices = [device for own in processes.values() for device in own[:each]]
    if map.options.get("devices") is not None:
        devices = [device for device in map.options["devices"] if device in devices]
    if not uses_axes:  # Each process is then on its own, and may be the only one to call.
        devices = processes[jax.process_index()][:each]
        levels[0] = levels[0]._replace(size=sizes[0] // len(processes))
    results, out_structure = jax.tree.flatten(result)
    out_axes = zip(*(broadcast(level.options.get("out_axes", 0), result) for level in maps))
    outputs = [
        Leaf(_row(row, ()), _placement(axes, row.ndim + len(axes) - axes.count(None)))
        for axes, row in zip(out_axes, results)
    ]
    donated = _positions(map.options.get("donate_argnums", ()))
    return Survey(
        body,
        tuple(levels),
        tuple(devices),
        tuple(i for i in donated if i < len(args)),
        inputs,
        outputs,
        out_structure,
        collectives,
        uses_axes,
    )


def trace(body: Body, levels: Sequence[Level], rows: Sequence[Any]) -> tuple[Any, PyTree]:
    """The jaxpr of one row's work, and the shapes of its result."""
    bound = list({name: size for name, size in levels if name is not None}.items())
    with _refusing_inner_maps(body):
        # A new function each time, or JAX would answer from its cache.
        return jax.make_jaxpr(lambda *xs: body(*xs), axis_env=bound, return_shape=True)(*rows)


def broadcast(prefix: PyTree, tree: PyTree) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` above it. None counts as a leaf there."""
    values, structure = jax.tree.flatten(prefix, is_leaf=lambda value: value is None)
    subtrees = structure.flatten_up_to(tree)
    return [value for value, sub in zip(values, subtrees) for _ in jax.tree.leaves(sub)]


def _positions(numbers: Any) -> tuple[int, ...]:
    listed = numbers if hasattr(numbers, "__iter__") else [numbers]
    return tuple(sorted({int(number) for number in listed if number >= 0}))


def _in_axes(map: Map, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | None]:
    axes = map.options.get("in_axes", 0)
    if isinstance(axes, (tuple, list)):
        statics = static_positions(map)
        axes = tuple(None if i in statics else axis for i, axis in enumerate(axes))
    return broadcast((axes, 0), (args, kwargs))


def _placement(axes: Sequence[int | None], rank: int) -> Placement:
    """An inner map counts its axis in a row of the outer one; a spec counts in the whole array."""
    free = list(range(rank))
    return tuple(None if axis is None else free.pop(axis) for axis in axes)


def _row(whole: Any, placement: Placement) -> jax.ShapeDtypeStruct:
    shape = tuple(size for axis, size in enumerate(whole.shape) if axis not in placement)
    return jax.ShapeDtypeStruct(shape, whole.dtype, weak_type=whole.weak_type)


def _devices_by_process(map: Map) -> dict[int, list[Device]]:
    devices = map.options.get("devices")
    if devices is None:
        backend = map.options.get("backend")
        return {p: jax.local_devices(p, backend) for p in range(jax.process_count(backend))}
    processes = dict.fromkeys(device.process_index for device in devices)
    return {p: [device for device in devices if device.process_index == p] for p in processes}


@contextlib.contextmanager
def _refusing_inner_maps(body: Body) -> Iterator[None]:
    thread = threading.current_thread()

    def refuse(map: Map, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.current_thread() is not thread:
            return proceed(*args, **kwargs)
        raise NoPlainForm(
            f"{identify(body.fun).name} calls the pmapped {identify(map.fun).name} inside its "
            "body, which has no shard_map form until the body changes. Write it as "
            "pmap(pmap(f)), or replace the inner pmap with jax.vmap under the same axis_name."
        )

    with _observers.observing(refuse):
        yield


def _traces_unmapped(body: Body, rows: Sequence[Any]) -> bool:
    try:
        trace(body, (), rows)
    except Exception:  # It traced with the axes bound, so their absence is the cause.
        return False
    return True


def _collectives(jaxpr: Any, names: Sequence[Hashable]) -> Iterator[Collective]:
    for equation in jaxpr.eqns:
        axes = equation.params.get("axis_name", equation.params.get("axes", ()))
        listed = [axes, *axes] if isinstance(axes, (tuple, list)) else [axes]
        if any(type(axis) is not int and axis is not None and axis in names for axis in listed):
            frames = getattr(equation.source_info.traceback, "frames", ())
            places = ((frame.file_name, frame.line_num) for frame in frames)
            place = next((p for p in places if not p[0].startswith(_PLUMBING)), ("<unknown>", 0))
            yield Collective(equation.primitive.name, *place)
        for value in jax.tree.leaves(list(equation.params.values())):
            inner = getattr(value, "jaxpr", value)
            if isinstance(inner, jax.extend.core.Jaxpr):
                yield from _collectives(inner, names)
