"""Compile a project's modules so that they show every value to a listener.

The listener is an object in `builtins`, with the methods that `_Prober` calls. Each syntax node has
a number: its place in `ast.walk` of the file as it was written, plus an offset for the file. This
imports no jax.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import importlib.machinery
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

LISTENER = "__pmap_compat__"
_MARK = "<function at node "

_VALUES = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Tuple, ast.List, ast.Dict, ast.Set, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.IfExp),
    *(ast.NamedExpr, ast.Compare, ast.Await, ast.Yield),
)
_NOT_EVALUATED = ("annotation", "returns", "type_params", "pattern")


def is_probed(node: ast.AST) -> bool:
    """Whether the listener hears of this expression when it runs."""
    is_load = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
    return is_load and isinstance(node, (*_VALUES, ast.Call))


def evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and what is below it, but for annotations and patterns."""
    pending = [node]
    for node in pending:
        yield node
        for field, value in ast.iter_fields(node):
            if field not in _NOT_EVALUATED:
                values = value if isinstance(value, list) else [value]
                pending += [child for child in values if isinstance(child, ast.AST)]


def node_of(code: CodeType) -> int | None:
    """The number of the definition or lambda behind some code; None if it has no probes."""
    marks = (c for c in code.co_consts if type(c) is str and c.startswith(_MARK))
    return next((int(mark[len(_MARK) : -1]) for mark in marks), None)


def with_probes(tree: ast.Module, path: str, offset: int) -> CodeType:
    probed = ast.fix_missing_locations(_Prober(tree, offset).visit(tree))
    return compile(probed, path, "exec", dont_inherit=True)


def load_with(compiler: Callable[[str, str], CodeType | None]) -> None:
    """Let `compiler(module name, path)` supply the code of the script and of each module."""
    loader: Any = importlib.machinery.SourceFileLoader
    stock = loader.get_code

    def get_code(self: Any, name: str) -> CodeType:
        return compiler(name or self.name, self.path) or stock(self, name)

    def path_hook(entry: str) -> _Script:
        # Python asks the path hooks about its script, in case that is an archive with a __main__.
        is_script = "__main__" not in sys.argv[:1] and os.path.abspath(entry) == script
        if is_script and (code := compiler("__main__", script)):
            return _Script(script, code)
        raise ImportError

    loader.get_code = get_code
    script = os.path.abspath(sys.argv[0]) if sys.argv else ""
    if os.path.isfile(script):
        sys.path_hooks.insert(0, path_hook)


class _Script:
    """Finds and loads a script as `__main__`, and leaves things as `python script.py` does."""

    def __init__(self, path: str, code: CodeType) -> None:
        self._path, self._code = path, code

    def find_spec(self, name: str, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != "__main__":
            return None
        with contextlib.suppress(ValueError):
            places = list(map(os.path.abspath, sys.path))
            sys.path[places.index(self._path)] = os.path.dirname(os.path.realpath(self._path))
        return importlib.machinery.ModuleSpec(name, self, origin=self._path)  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        setattr(builtins, f"{LISTENER}script__", self._code)
        return compile(f"__spec__ = __package__ = None; exec({LISTENER}script__)", "<run>", "exec")


class _Prober(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, offset: int) -> None:
        self._numbers = {node: offset + i for i, node in enumerate(ast.walk(tree))}

    def _tell(self, method: str, node: ast.AST, *values: ast.expr) -> ast.expr:
        return self._call(method, node, ast.Constant(self._numbers[node]), *values)

    def _call(self, method: str, place: ast.AST, *arguments: ast.expr) -> ast.expr:
        listener = ast.Attribute(ast.Name(LISTENER, ast.Load()), method, ast.Load())
        return ast.copy_location(ast.Call(listener, list(arguments), []), place)

    def _look(self, node: ast.AST, name: str) -> ast.expr:
        """Show the variable `name` as the value of `node`, which binds or may change it."""
        return self._tell("see", node, ast.copy_location(ast.Name(name, ast.Load()), node))

    def _after_binding(self, targets: Iterable[ast.AST | None]) -> list[ast.expr]:
        looks = []
        for target in targets:
            if isinstance(target, (ast.Tuple, ast.List)):
                looks += self._after_binding(target.elts)
            elif isinstance(target, ast.Starred):
                looks += self._after_binding([target.value])
            elif isinstance(root := _root(target), ast.Name):
                looks.append(self._look(root, root.id))
        return looks

    def _on_entry(self, node: Any) -> list[ast.expr]:
        parameters = (arg for arg in ast.iter_child_nodes(node.args) if isinstance(arg, ast.arg))
        entry = self._tell("enter", node, ast.Constant(f"{_MARK}{self._numbers[node]}>"))
        return [entry, *(self._look(parameter, parameter.arg) for parameter in parameters)]

    def generic_visit(self, node: ast.AST) -> ast.AST:
        kept = {field: getattr(node, field) for field in _NOT_EVALUATED if hasattr(node, field)}
        for field in kept:
            setattr(node, field, None)
        super().generic_visit(node)
        vars(node).update(kept)
        if isinstance(node, ast.Call):  # The clock tells which arrays were made during the call.
            return self._tell("returned", node, self._call("clock", node), node)
        return self._tell("see", node, node) if is_probed(node) else node  # type: ignore[arg-type]

    def _statement(self, node: ast.stmt, looks: list[ast.expr]) -> list[ast.AST]:
        return [self.generic_visit(node), *_statements(looks)]

    def visit_Assign(self, node: ast.Assign) -> Any:
        return self._statement(node, self._after_binding(node.targets))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self._statement(node, self._after_binding([node.value and node.target]))

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        old = [self._look(node, node.target.id)] if isinstance(node.target, ast.Name) else []
        return [*_statements(old), *self._statement(node, self._after_binding([node.target]))]

    def visit_Expr(self, node: ast.Expr) -> Any:
        """A call for its effect may fill its receiver or an argument, as `append` does."""
        call, given = node.value, []
        if isinstance(call, ast.Call):
            given = [x for x in (call.func, *call.args) if isinstance(x, (ast.Name, ast.Attribute))]
        return self._statement(node, self._after_binding(given))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        aliases = [alias for alias in node.names if alias.name != "*"]
        looks = [self._look(alias, alias.asname or alias.name) for alias in aliases]
        return node if node.module == "__future__" else [node, *_statements(looks)]

    def _opening(self, node: Any, looks: list[ast.expr]) -> Any:
        start = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and _has_docstring(node)
        self.generic_visit(node)
        node.body[start:start] = _statements(looks)
        return node

    def visit_For(self, node: Any) -> Any:
        return self._opening(node, self._after_binding([node.target]))

    def visit_With(self, node: Any) -> Any:
        return self._opening(node, self._after_binding(item.optional_vars for item in node.items))

    def visit_FunctionDef(self, node: Any) -> Any:
        decorators = list(node.decorator_list)
        self._opening(node, self._on_entry(node))
        pairs = zip(decorators, node.decorator_list)
        node.decorator_list = [self._tell("decorator", old, new) for old, new in pairs]
        return [node, *_statements([self._look(node, node.name)])]

    visit_AsyncFor, visit_AsyncWith, visit_AsyncFunctionDef = (
        visit_For,
        visit_With,
        visit_FunctionDef,
    )

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        probed = self.generic_visit(node)
        node.body = _last([*self._on_entry(node), node.body])
        return probed

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        looks = self._after_binding([node.target])
        self.generic_visit(node)
        node.ifs.insert(0, _last([*looks, ast.Constant(True)]))
        return node

    def visit_If(self, node: Any) -> Any:
        probed = self.generic_visit(node)
        node.test = self._tell("branch", node, node.test)
        return probed

    visit_IfExp = visit_If

    def visit_TypeAlias(self, node: ast.AST) -> ast.AST:
        return node


def _root(node: ast.AST | None) -> ast.AST | None:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node


def _has_docstring(node: Any) -> bool:
    return ast.get_docstring(node, clean=False) is not None


def _statements(expressions: list[ast.expr]) -> list[ast.AST]:
    return [ast.copy_location(ast.Expr(expression), expression) for expression in expressions]


def _last(expressions: list[ast.expr]) -> ast.expr:
    return ast.Subscript(ast.Tuple(expressions, ast.Load()), ast.Constant(-1), ast.Load())
