"""PM007: x[0] on a pmap result is no longer a local read."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.check.analysis.results import Result
from pmap_compat._tools.check.findings import Match, Rule, UseOurs
from pmap_compat._tools.source.tree import argument, literal

PAGE = """\
x[0] used to read one device's shard. The result of a pmap is now a global array, so x[0] runs a
program on every device and leaves its answer on all of them, and with several processes it can fail
or hang. pmap_compat.unreplicate reads the one shard, for a whole pytree at once.

    - params = jax.tree.map(lambda x: x[0], params)
    + params = pmap_compat.unreplicate(params)

By itself, the rule follows the results of any pmap, and replicated values, within one file, and
trusts a helper named like unreplicate or unpmap. It leaves alone an index into a tuple or list that
the mapped function is seen to return, and the results of a pmap with out_axes.

Most results cross files, so most reads are found only by running the program:

    pmap-compat run --report report.json train.py
    pmap-compat check --fix --from-report report.json

`pmap-compat run` restores the old x[i] without an edit.

Fix: safe for a read that a run saw. For any other it is unsafe, and is offered only where the file
shows that x is an array: of a tuple, unreplicate(x) would be something other than x[0].
"""

_TREE_MAPS = frozenset({"jax.tree.map", "jax.tree_util.tree_map", "jax.tree_map"})
_CHANGED = "{} of a pmap result now involves every device"
_ADVICE = "use pmap_compat.unreplicate"


def find(module: Module) -> Iterator[Match]:
    seen = {match.node: match for match in _seen_by_a_run(module)}
    yield from seen.values()
    yield from (match for match in _inferred(module) if match.node not in seen)


def _seen_by_a_run(module: Module) -> Iterator[Match]:
    if not module.context.reads:
        return
    nodes: list[ast.expr] = [*module.tree.all(ast.Subscript), *module.tree.all(ast.Call)]
    seen = {node for node in nodes if module.text.end(node) in module.context.reads}
    for call in _first_row_maps(module):
        function = call.args[0]
        # A function with a name may have other callers, so its own index is rewritten instead.
        read = function.body if isinstance(function, ast.Lambda) else call
        if read in seen:
            seen.remove(read)
            fix = UseOurs(call, "unreplicate", call.args[1])
            yield Match(call, _CHANGED.format("taking [0] of each leaf"), _ADVICE, fix, safe=True)
    for node in seen:
        if isinstance(node, ast.Subscript) and (axis := _first_row_axis(node)) is not None:
            fix = UseOurs(node, "unreplicate", node.value, f", axis={axis}" if axis else "")
            # The run saw only arrays here, but a helper may be given tuples as well.
            is_mixed = module.results.container(node.value) is not None
            yield Match(
                node, _CHANGED.format("taking [0]"), _ADVICE, None if is_mixed else fix, True
            )
        else:
            yield Match(node, _CHANGED.format("reading a row"), "index jax.device_get(x) instead")


def _inferred(module: Module) -> Iterator[Match]:
    if not any(word in module.text.code for word in ("pmap", "device_put_", "replicate")):
        return
    for call in _first_row_maps(module):
        tree = call.args[1]
        if _result(module, tree) or _is_in_unreplicator(module, call):
            fix = UseOurs(call, "unreplicate", tree)
            yield Match(call, _CHANGED.format("taking [0] of each leaf"), _ADVICE, fix)
    for node in module.tree.all(ast.Subscript):
        if _first_row_axis(node) != 0 or not (result := _result(module, node.value)):
            continue
        parent = module.tree.parents[node]
        key = parent.slice if isinstance(parent, ast.Subscript) and parent.value is node else None
        if result.container or literal(key, str) is not None:
            continue
        is_array = isinstance(node.slice, ast.Tuple) or all(
            map(module.arrays.is_array, result.rows)
        )
        if is_array and result.on_every_path:
            fix = UseOurs(node, "unreplicate", node.value)
            yield Match(node, _CHANGED.format("taking [0]"), _ADVICE, fix)
        else:
            advice = f"if it is an array, {_ADVICE} (--from-report can tell)"
            yield Match(node, _CHANGED.format("taking [0]"), advice)


def _first_row_maps(module: Module) -> Iterator[ast.Call]:
    for call in module.names.calls(_TREE_MAPS):
        has_one_tree = len(call.args) == 2 and not call.keywords and argument(call, 1, None)
        if has_one_tree and _takes_first_row(module, call.args[0]):
            yield call


def _result(module: Module, node: ast.expr) -> Result | None:
    result = module.results.of(node)
    # Under an outer pmap it is a tracer, and indexing that never changed.
    return None if result and module.scopes.function_of(node) in module.pmaps.traced else result


def _is_in_unreplicator(module: Module, node: ast.AST) -> bool:
    """Such a helper is mostly called from other files, but its name says what it is given."""
    name = getattr(module.scopes.function_of(node), "name", "").lower().replace("_", "")
    return "unreplicate" in name or "unpmap" in name


def _first_row_axis(node: ast.Subscript) -> int | None:
    """0 for a read of `x[0]`, `x[0, ...]` or `x[0, :]`, 1 for `x[:, 0]`, and so on."""
    indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    chosen = [axis for axis, index in enumerate(indices) if not _keeps_all(index)]
    if len(chosen) != 1 or not isinstance(node.ctx, ast.Load):
        return None
    (axis,) = chosen
    is_counted = all(isinstance(index, ast.Slice) for index in indices[:axis])
    return axis if is_counted and literal(indices[axis], int) == 0 else None


def _keeps_all(index: ast.expr) -> bool:
    if isinstance(index, ast.Slice):
        return not (index.lower or index.upper or index.step)
    return isinstance(index, ast.Constant) and index.value is ...


def _takes_first_row(module: Module, node: ast.expr) -> bool:
    call = module.names.value(node)
    if isinstance(call, ast.Call) and module.names.callee(call) == "operator.itemgetter":
        return [literal(index, int) for index in call.args] == [0]
    function = module.flow.function(node)
    if function is None or len(function.args.args) != 1:
        return False
    body: ast.AST | None
    if isinstance(function, ast.Lambda):
        body = function.body
    else:
        statements = function.body[1:] if ast.get_docstring(function) else function.body
        if function.decorator_list or len(statements) != 1:
            return False
        body = statements[0].value if isinstance(statements[0], ast.Return) else None
    if not isinstance(body, ast.Subscript) or _first_row_axis(body) != 0:
        return False
    return getattr(body.value, "id", None) == function.args.args[0].arg


RULE = Rule("PM007", "first-row", "x[0] on a pmap result is no longer a local read", PAGE, find)
