"""Code that already expects a name to be missing."""

from __future__ import annotations

import ast

from pmap_compat._lint.analysis.tree import Tree, literal

_OLDER = (ast.Lt, ast.LtE)
_NEWER = (ast.Gt, ast.GtE)


def is_guarded(tree: Tree, node: ast.AST, name: str) -> bool:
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


def _has_fallback(statement: ast.Try, child: ast.AST, node: ast.AST) -> bool:
    """Whether a `try` picks between two spellings.

    A long one is there for something else, such as JAX not being installed.
    """
    if len(statement.body) > 2 or child not in [*statement.body, *statement.handlers]:
        return False
    if any(isinstance(sibling, ast.Import) for sibling in statement.body):
        return False
    raised = {"ImportError"} if isinstance(node, ast.alias) else {"AttributeError"}
    if isinstance(child, ast.ExceptHandler):  # the old spelling, after the new one has failed
        raised = {"ImportError", "ModuleNotFoundError", "AttributeError"}
    caught = (part for h in statement.handlers if h.type for part in ast.walk(h.type))
    return any(getattr(part, "id", None) in raised for part in caught)
