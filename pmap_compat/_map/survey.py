"""What a jaxpr holds that matters for laying it out on devices."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.sharding import NamedSharding

from pmap_compat._jax import tracing
from pmap_compat._map.body import Body

_REDUCTIONS = frozenset({"psum", "pmax", "pmin", "pxor", "psum_invariant"})
PLACEMENTS = frozenset({"device_put", "sharding_constraint", "reshard", "mesh_cast"})
# `vmap` refuses these, or (for the `rbg` generators) gives other numbers than a loop would.
_UNBATCHABLE = frozenset({"pure_callback", "ffi_call", "call_exported", "rng_bit_generator"})


class Survey(NamedTuple):
    axes: frozenset[Hashable] = frozenset()  # free axis names, axis_index included
    communicates: frozenset[Hashable] = frozenset()  # those that data crosses
    maps: tuple[Body, ...] = ()  # the outermost pmaps inside
    has_groups: bool = False
    is_pinned: bool = False  # mentions a device or a mesh of its own
    is_serial: bool = False  # has to run one row at a time
    equations: int = 0

    @property
    def needs_rewriting(self) -> bool:
        return bool(self.axes or self.maps or self.is_pinned)

    def merged(self, other: Survey) -> Survey:
        if other is _NOTHING or self is _NOTHING:
            return self if other is _NOTHING else other
        return Survey(
            self.axes | other.axes,
            self.communicates | other.communicates,
            tuple(dict.fromkeys(self.maps + other.maps)),
            self.has_groups or other.has_groups,
            self.is_pinned or other.is_pinned,
            self.is_serial or other.is_serial,
            self.equations + other.equations,
        )


_NOTHING = Survey()
_surveyed: weakref.WeakKeyDictionary[Any, tuple[Survey, set[int]]] = weakref.WeakKeyDictionary()


def of_jaxpr(jaxpr: Any) -> Survey:
    return _survey(jaxpr)[0]


def plain_equations(jaxpr: Any) -> set[int]:
    """The ids of those that hold no jaxpr, and do the same wherever their row runs."""
    return _survey(jaxpr)[1]


def _survey(jaxpr: Any) -> tuple[Survey, set[int]]:
    known = _surveyed.get(jaxpr)
    if known is None:
        found, plain = Survey(equations=len(jaxpr.eqns)), set()
        for equation in jaxpr.eqns:
            if (own := of_equation(equation)) is _NOTHING:
                plain.add(id(equation))
            else:
                found = found.merged(own)
        known = _surveyed[jaxpr] = found, plain
    return known


def of_body(body: Body) -> Survey:
    return of_jaxpr(plain_jaxpr(body))


def plain_jaxpr(body: Body) -> Any:
    return body.memo(
        "plain", lambda: tracing.with_plain_primitives(body.jaxpr, body.axis.bindings())
    )


def of_equation(equation: Any) -> Survey:
    params, primitive = equation.params, equation.primitive
    if (body := inner_map(equation)) is not None:
        inside, own = of_body(body), {body.axis.name}
        return inside._replace(
            axes=inside.axes - own, communicates=inside.communicates - own, maps=(body,)
        )
    if names := frozenset(axis_names(equation)):
        return Survey(
            axes=names,
            communicates=frozenset() if primitive.name == "axis_index" else names,
            has_groups=params.get("axis_index_groups") is not None,
        )
    found = _NOTHING
    for value in params.values():
        if isinstance(value, (Jaxpr, ClosedJaxpr, tuple)):
            for jaxpr in jaxprs_in(value):
                found = found.merged(of_jaxpr(jaxpr))
    if _is_pinned(equation):
        found = found._replace(is_pinned=True)
    if _is_serial(equation):
        found = found._replace(is_serial=True)
    return found


def inner_map(equation: Any) -> Body | None:
    body = equation.params.get("body")
    return body if isinstance(body, Body) else None


def axis_parameter(equation: Any) -> str:
    return "axes" if equation.primitive.name in _REDUCTIONS else "axis_name"


def axis_names(equation: Any) -> tuple[Hashable, ...]:
    """The named axes of a collective; none for any other equation."""
    names = equation.params.get(axis_parameter(equation), ())
    if not isinstance(names, (tuple, list)):
        return (names,)
    if equation.primitive.name in _REDUCTIONS:
        return tuple(name for name in names if not isinstance(name, int))
    return tuple(names)


def jaxprs_in(parameter: Any) -> Iterator[Any]:
    if isinstance(parameter, (Jaxpr, ClosedJaxpr)):
        yield parameter
    elif isinstance(parameter, tuple):
        yield from (item for item in parameter if isinstance(item, (Jaxpr, ClosedJaxpr)))


def _is_pinned(equation: Any) -> bool:
    if equation.primitive.name in PLACEMENTS:
        return True
    shardings = (
        *equation.params.get("in_shardings", ()),
        *equation.params.get("out_shardings", ()),
    )
    if any(hasattr(sharding, "device_set") for sharding in shardings):
        return True
    # A closed-over sharded array leaves its mesh in the types of whatever is computed from it.
    types = (getattr(variable.aval, "sharding", None) for variable in equation.outvars)
    return any(
        isinstance(sharding, NamedSharding) and not sharding.mesh.empty for sharding in types
    )


def _is_serial(equation: Any) -> bool:
    primitive = equation.primitive
    if primitive.name in _UNBATCHABLE or tracing.has_side_effects(equation.effects):
        return True
    if primitive.name.startswith("random_"):
        variables = (*equation.invars, *equation.outvars)
        return any("rbg" in str(variable.aval.dtype) for variable in variables)
    return False
