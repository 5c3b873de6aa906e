"""PM007: x[0] on a pmap result is no longer a local read."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from pmap_compat._tools.lint.analysis.module import Module
from pmap_compat._tools.lint.analysis.results import Result
from pmap_compat._tools.lint.analysis.tree import literal
from pmap_compat._tools.lint.findings import Match, Rule, UseOurs

PAGE = """\
x[0] used to read one device's shard. The result of a pmap is now a global array, so x[0] runs a
program on every device and leaves its answer on all of them, and with several processes it can fail
or hang. pmap_compat.unreplicate reads the one shard, for a whole pytree at once.

    - params = jax.tree.map(lambda x: x[0], params)
    + params = pmap_compat.unreplicate(params)

The rule follows the results of either pmap, and replicated values, within one file, and trusts a
helper named like unreplicate or unpmap. It leaves alone an index into a tuple or list that the
mapped function is seen to return, and the results of a pmap with out_axes.
`pmap-compat run` restores the old x[i] without an edit.

Fix: unsafe. It rests on x being an array: were it a tuple or list, unreplicate(x) would be
something other than x[0]. None is offered where the file gives reason to doubt that.
"""

_TREE_MAPS = frozenset({"jax.tree.map", "jax.tree_util.tree_map", "jax.tree_map"})
_CHANGED = "{} of a pmap result now involves every device"
_ADVICE = "use pmap_compat.unreplicate"


def find(module: Module) -> Iterator[Match]:
    if not any(word in module.text.code for word in ("pmap", "device_put_", "replicate")):
        return
    for call in module.names.calls(_TREE_MAPS):
        if len(call.args) == 2 and not call.keywords and _takes_first_row(module, call.args[0]):
            tree = call.args[1]
            if _result(module, tree) or _is_in_unreplicator(module, call):
                fix = UseOurs(call, "unreplicate", tree)
                yield Match(call, _CHANGED.format("taking [0] of each leaf"), _ADVICE, fix)
    subscripts = [n for n in module.tree.all(ast.Subscript) if literal(n.slice, str) is None]
    used_as_tuples = {
        _variable(module, node.value) for node in subscripts if literal(node.slice, int)
    }
    for node in subscripts:
        if not _is_first_row(node) or not (result := _result(module, node.value)):
            continue
        parent = module.tree.parents[node]
        key = parent.slice if isinstance(parent, ast.Subscript) and parent.value is node else None
        if result.container or literal(key, str) is not None:
            continue
        variable = _variable(module, node.value)
        doubtful = key or not result.on_every_path or (variable and variable in used_as_tuples)
        fix = UseOurs(node, "unreplicate", node.value)
        yield Match(node, _CHANGED.format("taking [0]"), _ADVICE, None if doubtful else fix)


def _result(module: Module, node: ast.expr) -> Result | None:
    result = module.results.of(node)
    # Under an outer pmap it is a tracer, and indexing that never changed.
    return None if result and module.scopes.function_of(node) in module.pmaps.traced else result


def _is_in_unreplicator(module: Module, node: ast.AST) -> bool:
    """Such a helper is mostly called from other files, but its name says what it is given."""
    name = getattr(module.scopes.function_of(node), "name", "").lower().replace("_", "")
    return "unreplicate" in name or "unpmap" in name


def _variable(module: Module, node: ast.expr) -> tuple[ast.AST, str] | None:
    return (module.scopes.scope_of(node), node.id) if isinstance(node, ast.Name) else None


def _is_first_row(node: ast.AST) -> bool:
    """`x[0]`, `x[0, ...]` or `x[0, :]`, being read."""
    if not isinstance(node, ast.Subscript) or not isinstance(node.ctx, ast.Load):
        return False
    indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    return bool(indices) and literal(indices[0], int) == 0 and all(map(_keeps_all, indices[1:]))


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
    if not isinstance(body, ast.Subscript) or not _is_first_row(body):
        return False
    return getattr(body.value, "id", None) == function.args.args[0].arg


RULE = Rule("PM007", "first-row", "x[0] on a pmap result is no longer a local read", PAGE, find)
