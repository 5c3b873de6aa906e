"""The names in generated source: of the function, its arguments, the mesh axes and the devices."""

from __future__ import annotations

import inspect
import itertools
import json
import keyword
import sys
import types
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from pmap_compat._tools.migrate.explain.survey import NoPlainForm, Placement, Survey
from pmap_compat._tools.trace.identity import identify, map_of


class Names(NamedTuple):
    stem: str  # of the functions that the source defines
    callee: str  # what the source calls the mapped callable
    arguments: list[str]  # the positional ones, and then the keywords in sorted order
    axes: tuple[str, ...]


def choose(survey: Survey, reserved: Collection[str]) -> Names:
    fun = survey.body.fun
    stem = _identifiers([identify(fun).name.rpartition(".")[2]], "fun", reserved)[0]
    callee = stem if _is_simply(fun, stem) else "fun"
    positional, keywords = survey.body.structure.children()
    args, kwargs = positional.children(), keywords.node_data()[1]
    known = _positional_names(fun)
    wanted = [known[i] if i < len(known) else "" for i in range(len(args))] + sorted(kwargs)
    taken = {*reserved, callee, *(f"{stem}_{end}" for end in ("jit", "jitted", "sharded"))}
    arguments = _identifiers(wanted, "arg", taken)
    if arguments[len(args) :] != sorted(kwargs):
        raise NoPlainForm(f"rename the keyword arguments {sorted(kwargs)}, or pass by position.")
    return Names(stem, callee, arguments, _axis_names(survey))


def callee_note(names: Names, survey: Survey) -> list[str]:
    if names.callee == "fun":
        return ["# Set `fun` to the whole callable that pmap was given, with any partial or grad."]
    if map_of(getattr(survey.body.fun, "__globals__", {}).get(names.callee)):
        return [f"# Take the pmap off `{names.callee}`: this calls the function itself."]
    if "<locals>" in identify(survey.body.fun).name:
        return [f"# `{names.callee}` is the local function that pmap was given."]
    return []


def devices_text(devices: Sequence[Any]) -> str:
    """An expression for exactly these devices."""
    chosen, platform = list(devices), devices[0].platform
    backend = "" if platform == jax.default_backend() else json.dumps(platform)
    if chosen == jax.local_devices(backend=platform)[: len(chosen)]:
        return f"jax.local_devices({backend and 'backend=' + backend})[:{len(chosen)}]"
    positions = [jax.devices(platform).index(device) for device in chosen]
    return f"[jax.devices({backend})[i] for i in {positions}]"


def spec_text(placement: Placement, axes: Sequence[str]) -> str:
    names = {axis: name for axis, name in zip(placement, axes) if axis is not None}
    rank = max(names, default=-1) + 1
    return f"P({', '.join(json.dumps(names[i]) if i in names else 'None' for i in range(rank))})"


def tuple_text(items: Iterable[str]) -> str:
    listed = list(items)
    return f"({listed[0]},)" if len(listed) == 1 else f"({', '.join(listed)})"


def _is_simply(fun: Any, name: str) -> bool:
    """Whether `name`, where it is defined, means all of `fun` and not what `fun` wraps."""
    home = sys.modules.get(getattr(fun, "__module__", None) or "")
    bound = getattr(fun, "__globals__", {}).get(name, getattr(home, name, fun))
    if getattr(home, name, None) is fun:
        return True
    if not isinstance(fun, types.FunctionType) or hasattr(fun, "__wrapped__"):
        return False
    if fun.__code__.co_name != name:
        return False
    while map := map_of(bound):  # under a pmap decorator, which goes
        bound = map.fun
    return fun.__qualname__.endswith(f"<locals>.{name}") or (
        fun.__qualname__ == name and bound is fun
    )


def _positional_names(fun: Any) -> list[str]:
    try:
        parameters = inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _axis_names(survey: Survey) -> tuple[str, ...]:
    names: list[str] = []
    given = [level.axis_name for level in survey.levels]
    for depth, name in enumerate(given):
        is_plain = type(name) is str and name.isascii() and name.isprintable() and name != ""
        if name is None or name in given[depth + 1 :]:
            is_plain = False
        elif not is_plain and survey.uses_axes:
            raise NoPlainForm(
                f"a mesh axis must be named by a plain ASCII string, but axis_name is {name!r}. "
                "Rename it, in the collectives too."
            )
        spare = (f"axis{n}" for n in itertools.count(depth) if f"axis{n}" not in [*given, *names])
        names.append(str(name) if is_plain else next(spare))
    return tuple(names)


def _identifiers(wanted: Sequence[str], default: str, taken: Collection[str]) -> list[str]:
    names: list[str] = []
    for i, name in enumerate(wanted):
        if not name.isidentifier() or keyword.iskeyword(name):
            name = default if len(wanted) == 1 else f"{default}{i}"
        while name in taken or name in names:
            name += "_"
        names.append(name)
    return names
