"""PM009: a Mesh and NamedSharding that a helper says in one line."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from pmap_compat._tools.check.analysis.meshes import NAMED_SHARDING, is_flat_mesh, splits_first_axis
from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.check.findings import Match, Rule
from pmap_compat._tools.source.names import element
from pmap_compat._tools.source.syntax import argument

PAGE = """\
Code that has moved off device_put_replicated and device_put_sharded often builds a one-axis mesh
only to replicate an array or to split its first axis. That works, but takes several lines:

    - mesh = Mesh(np.array(jax.devices()), ("x",))
    - batch = jax.device_put(batch, NamedSharding(mesh, P("x")))
    + batch = jax.device_put(batch, pmap_compat.sharding.FIRST_DIM)

Stacking one copy for each device also holds all of them in one place first, which replicate avoids:

    - jax.device_put(jnp.stack([x] * len(devices)), NamedSharding(mesh, P("x")))
    + pmap_compat.replicate(x, devices)

A mesh that is used for anything else, such as a shard_map, is left alone, and so is a file that
has no pmap.

Fix: none, since other files may rely on the name of the mesh's axis.
"""

_STACKS = frozenset({"numpy.stack", "jax.numpy.stack"})


def find(module: Module) -> Iterator[Match]:
    if not module.pmaps.are_used:
        return
    names = module.names
    for call in names.calls({"jax.device_put"}):
        sharding = names.value(argument(call, 1, "device"))
        if names.callee(sharding) in NAMED_SHARDING and _is_copies(module, argument(call, 0, "x")):
            yield Match(
                call,
                "this stacks a copy for each device by hand",
                "use pmap_compat.replicate",
            )
    only_for_shardings: dict[tuple[ast.AST | None, str], bool] = {}
    for call in names.calls(NAMED_SHARDING):
        mesh = argument(call, 0, "mesh")
        splits = splits_first_axis(names, argument(call, 1, "spec"))
        if splits is None or argument(call, 2, "memory_kind") or not is_flat_mesh(names, mesh):
            continue
        if isinstance(mesh, ast.Name):
            if (
                variable := (module.scopes.owner(mesh.id, mesh), mesh.id)
            ) not in only_for_shardings:
                only_for_shardings.update(_variables_only_for_shardings(module, mesh.id))
            if not only_for_shardings[variable]:
                continue
        yield Match(
            call,
            "this mesh exists only to " + ("split the first axis" if splits else "replicate"),
            f"use pmap_compat.sharding.{'FIRST_DIM' if splits else 'REPLICATED'}",
        )


def _variables_only_for_shardings(
    module: Module, name: str
) -> dict[tuple[ast.AST | None, str], bool]:
    """For each variable called `name`, whether all it does is make the two plain shardings."""
    verdicts: dict[tuple[ast.AST | None, str], bool] = {}
    for use in module.scopes.loads[name]:
        call = module.tree.parents[use]
        plain = (
            isinstance(call, ast.Call)
            and module.names.callee(call) in NAMED_SHARDING
            and splits_first_axis(module.names, argument(call, 1, "spec")) is not None
        )
        variable = module.scopes.owner(name, use), name
        verdicts[variable] = plain and verdicts.get(variable, True)
    return verdicts


def _is_copies(module: Module, node: ast.AST | None) -> bool:
    """`stack([x] * len(devices))`, or times a device count."""
    stack = module.names.value(node)
    if not isinstance(stack, ast.Call) or module.names.callee(stack) not in _STACKS:
        return False
    copies = stack.args[0] if len(stack.args) == 1 and not stack.keywords else None
    if not isinstance(copies, ast.BinOp) or not isinstance(copies.op, ast.Mult):
        return False
    count = module.names.value(copies.right) or copies.right
    return element(copies.left, 0, 1) is not None and "device" in module.text.of(count)


RULE = Rule(
    "PM009",
    "manual-sharding",
    "a Mesh and NamedSharding that a helper says in one line",
    PAGE,
    find,
)
