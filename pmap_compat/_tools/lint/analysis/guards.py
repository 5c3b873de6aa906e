"""Code that already expects a name to be missing."""

from __future__ import annotations

import ast

from pmap_compat._renames import RENAMES
from pmap_compat._tools.lint.analysis.names import Names
from pmap_compat._tools.lint.analysis.tree import Tree, argument, literal

_OLDER = (ast.Lt, ast.LtE)
_NEWER = (ast.Gt, ast.GtE)


def is_guarded(tree: Tree, names: Names, node: ast.AST, name: str) -> bool:
    """Whether `node`, a use of the dotted `name`, only runs on a JAX that has it."""
    attribute = name.rpartition(".")[2]
    for child, parent in tree.ancestry(node):
        if isinstance(parent, (ast.If, ast.IfExp)) and child is not parent.test:
            if isinstance(parent, ast.IfExp):
                taken = child is parent.body
            else:
                taken = tree.block(child) is parent.body  # type: ignore[arg-type]
            if _means_present(parent.test, attribute) is taken:
                return True
            if not taken and _finds_new_name(names, parent.test, name):
                return True
        elif isinstance(parent, ast.BoolOp):
            earlier = parent.values[: parent.values.index(child)]  # type: ignore[arg-type]
            goes_on_if = isinstance(parent.op, ast.And)
            if any(_means_present(test, attribute) is goes_on_if for test in earlier):
                return True
        elif isinstance(parent, ast.Try) and _has_fallback(parent, child, node):
            return True
    return False


def _means_present(test: ast.expr, attribute: str) -> bool | None:
    """The outcome of `test` which shows that the attribute exists; None if neither does."""
    outcome = True
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, outcome = test.operand, not outcome
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return outcome if any(_means_present(part, attribute) for part in test.values) else None
    if isinstance(test, ast.Call) and getattr(test.func, "id", "") in ("hasattr", "getattr"):
        return outcome if any(literal(given, str) == attribute for given in test.args) else None
    if isinstance(test, ast.Compare):
        operator = test.ops[0]
        if literal(test.left, str) == attribute and isinstance(operator, (ast.In, ast.NotIn)):
            return outcome is isinstance(operator, ast.In)
        if isinstance(operator, _OLDER + _NEWER) and _is_jax_version(test.left):
            return outcome is isinstance(operator, _OLDER)
    return None


def _is_jax_version(node: ast.expr) -> bool:
    words = (getattr(part, "id", "") or getattr(part, "attr", "") for part in ast.walk(node))
    spelled = " ".join(words).lower()
    return "jax" in spelled and "version" in spelled


def _finds_new_name(names: Names, test: ast.expr, name: str) -> bool:
    """Whether `test` passes on a JAX that has moved `name`, leaving the else for older ones."""
    if isinstance(test, ast.BoolOp):
        return any(_finds_new_name(names, part, name) for part in test.values)
    if not isinstance(test, ast.Call) or getattr(test.func, "id", "") != "hasattr":
        return False
    owner, attribute = argument(test, 0, None), argument(test, 1, None)
    return f"{names.dotted(owner)}.{literal(attribute, str)}" == RENAMES.get(name)


def _has_fallback(statement: ast.Try, child: ast.AST, node: ast.AST) -> bool:
    if isinstance(child, ast.ExceptHandler):  # the old spelling, after the new one has failed
        return _catches(child, {"ImportError", "ModuleNotFoundError", "AttributeError"})
    # A longer `try`, or one that imports a module, is there in case JAX is not installed.
    body = statement.body
    if len(body) > 2 or child not in body or any(isinstance(s, ast.Import) for s in body):
        return False
    raised = "ImportError" if isinstance(node, ast.alias) else "AttributeError"
    return any(_catches(handler, {raised}) for handler in statement.handlers)


def _catches(handler: ast.ExceptHandler, errors: set[str]) -> bool:
    caught = ast.walk(handler.type) if handler.type else ()
    return any(getattr(part, "id", None) in errors for part in caught)
