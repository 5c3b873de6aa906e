"""Code that walks jaxprs in a way that no restored name can serve."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from pmap_compat._older import NEW_PARAMETERS, UNSERVED_USES
from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.source.names import is_jax
from pmap_compat._tools.source.tree import Function

_OLD_FORM = "jax.lax.{} without {}"
OLD_PRIMITIVES = frozenset(_OLD_FORM.format(name, new) for name, new, _ in NEW_PARAMETERS)


def unserved(module: Module) -> Iterator[tuple[ast.AST, str]]:
    """Each such place, with a key of UNSERVED_USES or a member of OLD_PRIMITIVES."""
    for assignment in module.tree.all(ast.Assign):
        method = getattr(getattr(assignment.value, "func", None), "attr", None)
        if method in UNSERVED_USES and isinstance(assignment.targets[0], ast.Tuple):
            yield assignment.value, method
    if _passes_parameters_on(module):
        for key, primitive, rule in _rules(module):
            for name, new, since in NEW_PARAMETERS:
                if name == primitive and since <= module.context.version and not _takes(rule, new):
                    yield key, _OLD_FORM.format(name, new)


def _passes_parameters_on(module: Module) -> bool:
    """Whether it has a call like `rule(*values, **eqn.params)`."""
    spread = (word.value for word in module.tree.all(ast.keyword) if word.arg is None)
    return any(getattr(x, "attr", getattr(x, "id", "")).endswith("params") for x in spread)


def _rules(module: Module) -> Iterator[tuple[ast.AST, str, Function]]:
    """The functions that it files under a name of JAX: `{mul_p: f}` or `rules[mul_p] = f`."""
    filed = [pair for table in module.tree.all(ast.Dict) for pair in zip(table.keys, table.values)]
    for assignment in module.tree.all(ast.Assign):
        if isinstance(target := assignment.targets[0], ast.Subscript):
            filed.append((target.slice, assignment.value))
    for key, value in filed:
        if key and (name := module.names.dotted(key)) and is_jax(name):
            for rule in filter(None, map(module.flow.function, getattr(value, "elts", [value]))):
                yield key, name.rpartition(".")[2], rule


def _takes(function: Function, keyword: str) -> bool:
    signature = function.args
    named = [parameter.arg for parameter in (*signature.args, *signature.kwonlyargs)]
    return keyword in named or bool(signature.kwarg or getattr(function, "decorator_list", None))
