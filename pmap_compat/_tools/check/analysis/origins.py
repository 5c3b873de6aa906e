"""Where a value comes from within one file: variables, `self` attributes, calls and returns."""

from __future__ import annotations

import ast
from collections import defaultdict
from functools import cached_property

from pmap_compat._tools.source.memo import Follower, followed
from pmap_compat._tools.source.names import Names
from pmap_compat._tools.source.scopes import Scopes
from pmap_compat._tools.source.syntax import Function, Tree, argument, is_none

PARTIAL = frozenset({"functools.partial", "jax.tree_util.Partial"})
_MOST_SOURCES = 32  # keeps the scan linear


class Flow(Follower):
    def __init__(self, tree: Tree, scopes: Scopes, names: Names) -> None:
        super().__init__()
        self._tree, self._scopes, self._names = tree, scopes, names

    def sources(self, node: ast.AST) -> list[ast.AST]:
        """One step back: the nodes that may supply its value, placeholders of None aside."""
        found: list[ast.AST | None] = []
        if isinstance(node, (ast.Name, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
            found = [self._names.assigned(node)]
        elif isinstance(node, ast.Name):
            bindings = self._scopes.reaching(node)
            if len(bindings) < 2:
                return bindings
            return [b for b in bindings if not is_none(self._names.assigned(b))]
        elif isinstance(node, ast.Attribute):
            if owner := self._class_of_self(node.value):
                stores = self._self_stores.get((owner, node.attr), [])[:_MOST_SOURCES]
                found = [store for store in stores if not is_none(self._names.assigned(store))]
                found += self._scopes.bound_in(owner, node.attr)
        elif isinstance(node, ast.Call):
            if function := self.function(node.func):
                found = [*self.returns(function)]
        elif isinstance(node, ast.arg):
            found = self._passed(node)
        elif isinstance(node, ast.IfExp):
            found = [node.body, node.orelse]
        elif isinstance(node, ast.NamedExpr):
            found = [node.value]
        return [source for source in found if source and not is_none(source)]

    @followed
    def function(self, node: ast.AST) -> Function | None:
        """The one definition or lambda in this file that `node` names."""
        if isinstance(node, Function):
            return node
        if not isinstance(node, (ast.Name, ast.Attribute)):
            return None
        found = {function for source in self.sources(node) if (function := self.function(source))}
        return found.pop() if len(found) == 1 else None

    def returns(self, function: Function) -> list[ast.expr]:
        if isinstance(function, ast.Lambda):
            return [function.body]
        return self._returns.get(function, [])[:_MOST_SOURCES]

    def _passed(self, parameter: ast.arg) -> list[ast.AST | None]:
        signature = self._tree.parents[parameter]
        function = self._tree.parents[signature]
        assert isinstance(signature, ast.arguments)
        if not isinstance(function, ast.FunctionDef) or function.decorator_list:
            return []  # a decorator may hand the function something else, as pmap itself does
        if parameter in (signature.vararg, signature.kwarg):
            return []
        positional = [*signature.posonlyargs, *signature.args]
        passed: list[ast.AST | None] = []
        for call in self._callers.get(function, [])[:_MOST_SOURCES]:
            visible = positional[1:] if isinstance(call.func, ast.Attribute) else positional
            index = visible.index(parameter) if parameter in visible else None
            passed.append(argument(call, index, parameter.arg))
        return passed

    def _class_of_self(self, node: ast.AST) -> ast.AST | None:
        if isinstance(node, ast.Name) and node.id == "self":
            method = self._scopes.owner("self", node)
            if method and isinstance(owner := self._scopes.scope_of(method), ast.ClassDef):
                return owner
        return None

    @cached_property
    def _self_stores(self) -> dict[tuple[ast.AST | None, str], list[ast.AST]]:
        stores: dict[tuple[ast.AST | None, str], list[ast.AST]] = defaultdict(list)
        for node in self._tree.all(ast.Attribute):
            if type(node.ctx) is ast.Store:
                stores[self._class_of_self(node.value), node.attr].append(node)
        return stores

    @cached_property
    def _returns(self) -> dict[ast.AST, list[ast.expr]]:
        returns = defaultdict(list)
        for node in self._tree.all(ast.Return):
            if node.value:
                returns[self._scopes.scope_of(node)].append(node.value)
        return returns

    @cached_property
    def _callers(self) -> dict[Function | None, list[ast.Call]]:
        defined = {function.name for function in self._tree.all(ast.FunctionDef)}
        callers = defaultdict(list)
        for call in self._names.local_calls():
            if (
                getattr(call.func, "id", None) in defined
                or getattr(call.func, "attr", "") in defined
            ):
                callers[self.function(call.func)].append(call)
        return callers
