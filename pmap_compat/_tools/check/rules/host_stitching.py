"""PM010: hand-written conversion between host-local and global arrays."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from pmap_compat._tools.check.analysis.meshes import NAMED_SHARDING, is_flat_mesh, splits_first_axis
from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.check.findings import Match, Rule
from pmap_compat._tools.source.syntax import argument, literal

PAGE = """\
Moving between each process's own rows and one global array is one call:

    - shards = [jax.device_put(row, d) for row, d in zip(rows, jax.local_devices())]
    - x = jax.make_array_from_single_device_arrays(global_shape, sharding, shards)
    + x = pmap_compat.to_global(batch)

    - local = np.concatenate([shard.data for shard in x.addressable_shards])
    + local = pmap_compat.to_host_local(x)

The helpers take pytrees and do not copy data that is already in place. to_host_local keeps it on
the devices, so wrap it in np.asarray if you need it on the host. The conversions in
jax.experimental.multihost_utils are reported when they use a one-axis mesh over all devices.
A file that has no pmap is left alone.

Fix: none. Compare the shapes when you make the change.
"""

_UTILITIES = {
    "jax.experimental.multihost_utils.host_local_array_to_global_array": "to_global",
    "jax.experimental.multihost_utils.global_array_to_host_local_array": "to_host_local",
}
_TO_HOST = frozenset({"numpy.array", "numpy.asarray", "jax.device_get"})
_JOINS = frozenset(
    f"{np}.{join}" for np in ("numpy", "jax.numpy") for join in ("concatenate", "vstack")
)


def find(module: Module) -> Iterator[Match]:
    if not module.pmaps.are_used:
        return
    names = module.names
    for utility, helper in _UTILITIES.items():
        for call in names.calls({utility}):
            plain = splits_first_axis(names, argument(call, 2, "pspecs")) is not None
            if plain and is_flat_mesh(names, argument(call, 1, "global_mesh")):
                yield _match(call, helper)
    for call in names.calls({"jax.make_array_from_single_device_arrays"}):
        if _places_rows(module, call):
            yield _match(call, "to_global")
    for call in names.calls(_JOINS):
        axis = argument(call, 1, "axis")
        if (not axis or literal(axis, int) == 0) and _reads_shards(module, argument(call, 0, None)):
            yield _match(call, "to_host_local")


def _match(call: ast.Call, helper: str) -> Match:
    return Match(
        call, "this converts between local and global arrays by hand", f"use pmap_compat.{helper}"
    )


def _places_rows(module: Module, call: ast.Call) -> bool:
    """Its arrays are `[device_put(...) for ...]`, and its sharding is not seen to be another."""
    names = module.names
    arrays = names.value(argument(call, 2, "arrays"))
    if not isinstance(arrays, ast.ListComp) or not isinstance(arrays.elt, ast.Call):
        return False
    if names.callee(arrays.elt) != "jax.device_put":
        return False
    loop = arrays.generators[0]
    variables = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
    piece = argument(arrays.elt, 0, "x")
    if not piece or not any(getattr(node, "id", None) in variables for node in ast.walk(piece)):
        return False  # the same value everywhere
    sharding = names.value(argument(call, 1, "sharding"))
    if isinstance(sharding, ast.Call) and names.callee(sharding) in NAMED_SHARDING:
        return splits_first_axis(names, argument(sharding, 1, "spec")) is True
    # A loop over a sharding's index map serves any layout, which the helper does not.
    devices = names.value(loop.iter)
    parts = devices.args if isinstance(devices, ast.Call) and devices.args else [devices]
    return any(names.callee(names.value(part)) == "jax.local_devices" for part in parts)


def _reads_shards(module: Module, node: ast.AST | None) -> bool:
    """`[shard.data for shard in x.addressable_shards]`, perhaps converting each to NumPy."""
    shards = module.names.value(node)
    if not isinstance(shards, ast.ListComp) or len(shards.generators) != 1:
        return False
    loop, item = shards.generators[0], shards.elt
    if isinstance(item, ast.Call) and module.names.callee(item) in _TO_HOST and item.args:
        item = item.args[0]
    spelled = getattr(loop.iter, "attr", None), getattr(item, "attr", None)
    return spelled == ("addressable_shards", "data") and not loop.ifs


RULE = Rule(
    "PM010",
    "host-stitching",
    "hand-written conversion between host-local and global arrays",
    PAGE,
    find,
)
