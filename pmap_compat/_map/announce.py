"""Telling the run-time report where a call relies on more than stock `jax.pmap` offers."""

from __future__ import annotations

from typing import Any

import jax

from pmap_compat._arrays import provenance
from pmap_compat._arrays.layout import has_explicit_axes, is_row_sharding, row_sharding
from pmap_compat._arrays.leaves import is_concrete
from pmap_compat._arrays.transfer import equivalent
from pmap_compat._errors import DeviceCountError
from pmap_compat._events import emit
from pmap_compat._jax import dispatch, tracing
from pmap_compat._map import devices, survey
from pmap_compat._map.arguments import Arguments
from pmap_compat._map.body import Body
from pmap_compat._map.options import Options
from pmap_compat._map.program import survives_donation
from pmap_compat._map.trace import is_in_body


def call(options: Options, arguments: Arguments, body: Body) -> None:
    if is_in_body.get():
        return  # The outermost map reports the nest, on every call.
    for reason in _differences(options, arguments, body):
        emit("legacy-semantics", f"{body.name}: {reason}")
    if survey.of_body(body).maps:
        emit("nesting", body.name)
    try:
        layout = devices.layout(body)
    except DeviceCountError:
        return
    if (
        layout.spread.depth > 1
        or len(body.axis.devices or ()) > layout.spread.copies * body.axis.size
    ):
        emit("oversubscription", body.name)
        return
    axes = body.in_axes[len(body.in_axes) - len(arguments.leaves) :]
    for i, (x, axis, donated) in enumerate(zip(arguments.leaves, axes, arguments.donated())):
        if not is_concrete(x):
            continue
        wanted = row_sharding(layout.local_devices, axis, layout.spread.copies)
        is_in_place = equivalent(x.sharding, wanted, x.ndim)
        is_misplaced = (x.committed and not is_in_place) or has_explicit_axes(x.sharding)
        if is_misplaced or provenance.inherited_devices(x):
            emit("reshard", f"{body.name}: {arguments.name(i)}", x.nbytes)
        elif donated and is_in_place and survives_donation(x, axis, wanted):
            subject = f"{body.name}: {arguments.name(i)} survives its donation"
            emit("legacy-semantics", subject, x.nbytes)


def _differences(options: Options, arguments: Arguments, body: Body) -> list[str]:
    name, found = options.axis_name, survey.of_body(body)
    is_plain_name = isinstance(name, str) and name.isascii() and name.isprintable() and name != ""
    axes = (*options.in_axes.leaves, *options.out_axes.leaves)
    reasons = {
        "in_axes beside an empty argument": _stock_shifts_axes(options, arguments),
        "a negative axis": any(axis is not None and axis < 0 for axis in axes),
        "an axis name that is not a plain string": name is not None and not is_plain_name,
        "a device or a mesh inside the body": found.is_pinned,
        "a closure over a pmap output": any(map(_is_from_pmap, body.jaxpr.consts)),
        "a call under jax.set_mesh": tracing.has_mesh_context(),
        "a call under a transformation": not tracing.is_top_level(),
        "a collective that hangs if the processes' programs differ": (
            dispatch.pairs_launches_by_text(body.axis.platform)
            and body.axis.size != body.axis.local_size
            and body.axis.name in found.communicates
        ),
    }
    return [reason for reason, applies in reasons.items() if applies]


def _is_from_pmap(x: Any) -> bool:
    return bool(provenance.inherited_devices(x)) or is_row_sharding(getattr(x, "sharding", None))


def _stock_shifts_axes(options: Options, arguments: Arguments) -> bool:
    """Stock pairs a flat `in_axes` with the leaves, not the arguments, when their numbers match."""
    args, kwargs = arguments.tree
    dynamic = [arg for i, arg in enumerate(args) if i not in arguments.statics]
    counts = [jax.tree_util.tree_structure(arg).num_leaves for arg in dynamic]
    varied = len(set(options.in_axes.leaves)) > 1
    return varied and not kwargs and sum(counts) == len(counts) and 0 in counts
