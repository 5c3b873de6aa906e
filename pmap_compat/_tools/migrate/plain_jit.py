"""Whether a whole program can do without `shard_map`.

Under `jit` all arrays are global, while the helper for `shard_map` leaves each process its own. So
either all the maps of a program become `jit`, or none does.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from pmap_compat._tools.migrate.axes import BATCH, REPLICATED, ROWS
from pmap_compat._tools.migrate.classes import is_decorator
from pmap_compat._tools.migrate.facts import Facts, Mapped, Signature, WholeBatch
from pmap_compat._tools.migrate.project_files import File, Project
from pmap_compat._tools.migrate.solution import Solution
from pmap_compat._tools.migrate.unseen import COLLECTIVES

REDUCTIONS = {"jax.lax.pmean", "jax.lax.psum"}  # Over the whole batch, each gives its operand.
PMAPS = {"jax.pmap", "pmap_compat.pmap"}
JIT_KEYWORDS = {"static_broadcasted_argnums": "static_argnums", "donate_argnums": "donate_argnums"}

_KEYWORDS = {"axis_name", "in_axes", "out_axes", *JIT_KEYWORDS}
_OWN_RESULTS = (
    "a result depends on the device's place, as with axis_index, ppermute or an inner map"
)
_OF_PROCESSES = {"jax.distributed.initialize", "jax.host_id", "jax.process_index"}


def own_obstacle(project: Project, solution: Solution, mapped: Mapped) -> str | None:
    """Why this function needs `shard_map`."""
    if mapped.limit or not mapped.traces:
        return mapped.limit or "it was never called"
    for signature, whole in mapped.traces:
        if obstacle := _of_trace(solution, mapped, signature, whole):
            return obstacle
    if branches := solution.classes.unseen.one_sided_branches(mapped):
        return f"the branch at {project.place(branches[0])} was traced only one way"
    site: Any = mapped.site
    is_wrapped = is_decorator(project, site) and isinstance(site, ast.Call)
    maker = site.args[0] if is_wrapped and site.args else getattr(site, "func", site)
    keywords = {keyword.arg for keyword in getattr(site, "keywords", ())}
    has_function = is_decorator(project, site) or site.args
    if project.dotted(maker) not in PMAPS or keywords - _KEYWORDS or not has_function:
        return "its map chooses its devices, or takes its options from elsewhere"
    return None


def _of_trace(
    solution: Solution, mapped: Mapped, signature: Signature, whole: WholeBatch | None
) -> str | None:
    if signature.rows == 1:
        return "it ran on one device"
    if whole is None:
        return _OWN_RESULTS
    roles = [
        REPLICATED if leaf.axis is None else solution.role(("input", mapped.site, leaf.path))
        for leaf in signature.inputs
    ]
    if ROWS in roles:
        name = signature.inputs[roles.index(ROWS)].name(mapped.parameters, True)
        return f"its argument {''.join(name[:2])} keeps its leading axis"
    if whole.obstacle:
        return whole.obstacle
    if [i for i, role in enumerate(roles) if role == BATCH] != whole.batch:
        return "its batch had equal rows"
    for leaf, sources in zip(signature.outputs, signature.sources):
        is_equal = leaf.axis is None and all(roles[i] == REPLICATED for i in sources)
        if not is_equal and solution.role(("result", mapped.site, leaf.path)) != REPLICATED:
            return f"its {''.join(leaf.name([], False)[:2])} keeps its leading axis"
    return None


def shared_obstacles(project: Project, facts: Facts) -> Iterator[str]:
    """What stands against `jit` outside the maps' own traces."""
    sites = {node for mapped in facts.maps if mapped.site for node in ast.walk(mapped.site)}
    traced = {function for functions in facts.traced.values() for function in functions}
    lines = set()

    def was_traced(file: File, call: ast.Call) -> bool:
        return call in facts.ran and file.scopes.function_of(call) in traced

    for file in project.files.values():
        for node in (*file.tree.all(ast.Name), *file.tree.all(ast.Attribute)):
            name, call = project.dotted(node), file.tree.call_of(node)
            if name in _OF_PROCESSES and not _is_compared(project, call):
                yield f"each process may hold other values ({project.place(node)})"
            elif name in PMAPS and node not in sites:
                yield f"the map at {project.place(node)} was not watched"
            elif call and name in REDUCTIONS and was_traced(file, call):
                lines |= {(file.name, line) for line in lines_of(call)}
                if not call.args:
                    yield f"the collective at {project.place(node)} takes its value by keyword"
            elif name.startswith("jax.") and name.rpartition(".")[2] in COLLECTIVES:
                yield f"the collective at {project.place(node)} cannot be taken out"
            elif name == "jax.vmap" and call and "axis_name" in {k.arg for k in call.keywords}:
                yield f"the vmap at {project.place(node)} has collectives of its own"
    for whole in (whole for mapped in facts.maps for _, whole in mapped.traces if whole):
        for file_name, line in whole.collectives:
            if (file_name, line) not in lines:
                yield f"the collective at {file_name}:{line} is not the project's to take out"


def _is_compared(project: Project, call: ast.AST | None) -> bool:
    """As in `if jax.process_index() == 0`, which only picks the process that logs."""
    parent = call and project.parent(call)
    if not isinstance(parent, ast.Compare):
        return False
    return isinstance(project.parent(parent), (ast.If, ast.BoolOp))


def lines_of(call: ast.Call) -> range:
    return range(call.lineno, (call.end_lineno or call.lineno) + 1)
