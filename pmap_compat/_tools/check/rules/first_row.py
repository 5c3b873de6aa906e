"""PM007: x[0] on a pmap result is no longer a local read."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.check.findings import Match, Rule, UseOurs
from pmap_compat._tools.source.syntax import argument, literal

PAGE = """\
x[0] used to read one device's shard. The result of a pmap is now a global array, so x[0] runs a
program on every device and leaves its answer on all of them, and with several processes it can fail
or hang. pmap_compat.unreplicate reads the one shard, for a whole pytree at once.

    - params = jax.tree.map(lambda x: x[0], params)
    + params = pmap_compat.unreplicate(params)

Most results are made in one file and read in another, and source does not show whether x is an
array or a tuple. So this rule reports only the reads that a run saw:

    pmap-compat run --report report.json train.py
    pmap-compat check --fix --from-report report.json

`pmap-compat run` restores the old x[i] without an edit.

Fix: safe. A single x[0] becomes pmap_compat.first_row(x), which still indexes a tuple or a list.
"""

_TREE_MAPS = frozenset({"jax.tree.map", "jax.tree_util.tree_map", "jax.tree_map"})
_CHANGED = "{} of a pmap result now involves every device"


def find(module: Module) -> Iterator[Match]:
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
            yield _fixable("taking [0] of each leaf", UseOurs(call, "unreplicate", call.args[1]))
    for node in seen:
        if isinstance(node, ast.Subscript) and (axis := _first_row_axis(node)) is not None:
            # The run saw only the arrays that came here, so the fix must serve tuples too.
            options = f", axis={axis}" if axis else ""
            yield _fixable("taking [0]", UseOurs(node, "first_row", node.value, options))
        else:
            yield Match(node, _CHANGED.format("reading a row"), "index jax.device_get(x) instead")


def _fixable(read: str, fix: UseOurs) -> Match:
    return Match(fix.node, _CHANGED.format(read), f"use pmap_compat.{fix.name}", fix, safe=True)


def _first_row_maps(module: Module) -> Iterator[ast.Call]:
    for call in module.names.calls(_TREE_MAPS):
        has_one_tree = len(call.args) == 2 and not call.keywords and argument(call, 1, None)
        if has_one_tree and _takes_first_row(module, call.args[0]):
            yield call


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
