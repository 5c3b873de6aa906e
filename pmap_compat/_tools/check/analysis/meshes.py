"""Recognises the mesh that pmap used to build: one axis over the devices."""

from __future__ import annotations

import ast

from pmap_compat._tools.source.names import Names, element
from pmap_compat._tools.source.syntax import argument, is_none, literal

NAMED_SHARDING = frozenset({"jax.sharding.NamedSharding", "jax.NamedSharding"})
_SPECS = frozenset({"jax.sharding.PartitionSpec", "jax.P"})
_ARRAYS = frozenset({"numpy.array", "numpy.asarray"})


def is_flat_mesh(names: Names, node: ast.AST | None) -> bool:
    """Whether `node` is a mesh with one axis over all devices."""
    mesh = names.value(node)
    if not isinstance(mesh, ast.Call):
        return False
    callee = names.callee(mesh)
    if callee == "jax.make_mesh":
        return len(mesh.args) == 2 and not mesh.keywords and _is_full_shape(names, mesh.args[0])
    if callee != "jax.sharding.Mesh" or argument(mesh, 2, "axis_types"):
        return False
    devices = names.value(argument(mesh, 0, "devices"))
    if isinstance(devices, ast.Call) and devices.args:
        if names.callee(devices) == "jax.experimental.mesh_utils.create_device_mesh":
            return len(devices.args) == 1 and _is_full_shape(names, devices.args[0])
        if names.callee(devices) in _ARRAYS:
            devices = devices.args[0]
    return _is_bare_call(names, devices, "jax.devices")


def splits_first_axis(names: Names, node: ast.AST | None) -> bool | None:
    """True for `P("x")`, False for `P()`, None for any other spec."""
    spec = names.value(node)
    if not isinstance(spec, ast.Call) or names.callee(spec) not in _SPECS or spec.keywords:
        return None
    if all(map(is_none, spec.args)):
        return False
    named = literal(names.value(spec.args[0]), str) is not None
    return True if named and all(map(is_none, spec.args[1:])) else None


def _is_full_shape(names: Names, shape: ast.AST) -> bool:
    size = names.value(element(names.value(shape), 0, 1))
    if isinstance(size, ast.Call) and getattr(size.func, "id", None) == "len":
        return _is_bare_call(names, argument(size, 0, None), "jax.devices")
    return _is_bare_call(names, size, "jax.device_count")


def _is_bare_call(names: Names, node: ast.AST | None, callee: str) -> bool:
    call = names.value(node)
    if not isinstance(call, ast.Call) or call.args or call.keywords:
        return False
    return names.callee(call) == callee
