"""The expressions that add, drop or keep the leading axis, such as `jnp.stack([x] * n)` and `x[0]`.

Syntax finds them, also behind `jax.tree.map` and the project's own helpers, and the shapes that the
run saw confirm them.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pmap_compat._tools.migrate.facts import Facts, is_array
from pmap_compat._tools.migrate.project_files import Project
from pmap_compat._tools.source.syntax import Function, argument, is_none, literal

COPIES = "copies"  # a row for each device, all equal to the operand
SPLIT = "split"  # the operand's first axis, cut into a row for each device
FIRST = "first"  # one row of the operand
SAME = "same"  # element by element, so that it works with or without the axis

TREE_MAPS = {"jax.tree.map", "jax.tree_map", "jax.tree_util.tree_map", "jax.tree_multimap"}
_ARRAYS = "jax.numpy.", "numpy."
_LIBRARY = {
    **dict.fromkeys(("jax.device_put_replicated", "flax.jax_utils.replicate"), COPIES),
    **dict.fromkeys(("pmap_compat.device_put_replicated", "pmap_compat.replicate"), COPIES),
    **dict.fromkeys(("flax.training.common_utils.shard", "pmap_compat.shard"), SPLIT),
    **dict.fromkeys(("flax.jax_utils.unreplicate", "pmap_compat.unreplicate"), FIRST),
}
TO_HOST = {"jax.device_get", "numpy.asarray"}
_CASTS = {*TO_HOST, "jax.block_until_ready", "jax.numpy.asarray", "jax.numpy.array"}
_ELEMENTWISE = {"abs", "array", "copy", "exp", "log", "ones_like", "sqrt", "square", "zeros_like"}
_HARMLESS_CALLS = {"len", "range", "list", "tuple", "int", "numpy.shape", "jax.numpy.shape"}
_HARMLESS_CALLS |= {f"jax.{a}{b}" for a in ("", "local_") for b in ("devices", "device_count")}
_NAMES = ast.Name, ast.Tuple, ast.Starred
_WITH_EFFECTS = ast.NamedExpr, ast.Yield, ast.Await


class Idiom(NamedTuple):
    kind: str
    operands: tuple[Any, ...]  # expressions; in the idiom of a function, its parameters' names
    is_cast: bool = False  # of SAME: the values stay as they are
    to_host: bool = False  # the result is NumPy's


class Idioms:
    def __init__(self, project: Project, facts: Facts) -> None:
        self._project, self._facts = project, facts
        self._of_function: dict[ast.AST, Idiom | None] = {}
        self.at = functools.cache(self._confirmed)
        functions = [node for node in facts.ran if isinstance(node, Function)]
        # A helper is never edited, since it may serve other values too. Its callers are.
        self.helpers = {function for function in functions if self._helper(function)}
        self.inside = {node for function in self.helpers for node in _below(function)}

    def _confirmed(self, node: ast.AST) -> Idiom | None:
        if node in self.inside or node not in self._facts.ran:
            return None
        if is_filled(self._project, node):
            sizes = {shape[:1] for _, shape in self._facts.shapes(node)}
            rank = {len(shape) for _, shape in self._facts.shapes(node)}
            size, *more = node.args  # type: ignore[attr-defined]
            is_spelled = isinstance(size, (ast.Tuple, ast.List, ast.BinOp)) or (
                self._facts.shapes(size) <= {((), ())} and rank == {1}
            )
            is_even = all(self._facts.shapes(value) <= {((), ())} for value in more)
            is_copies = sizes == {(self._facts.devices,)} and is_spelled and is_even
            return Idiom(COPIES, ()) if is_copies else None
        if isinstance(node, ast.Subscript) and self._is_row_and_more(node):
            return Idiom(FIRST, (node.value,))
        if (idiom := self._form(node)) is None:
            return None
        rows, result = self._facts.devices, self._facts.shapes(node)
        for before in map(self._facts.shapes, idiom.operands):
            if idiom.kind == COPIES:
                before = {(path, (rows, *shape)) for path, shape in before or [((), ())]}
            elif idiom.kind == FIRST:
                before = {(path, shape[1:]) for path, shape in before}
            elif idiom.kind == SPLIT:
                before = {(p, (rows, s[0] // rows, *s[1:]) if s else None) for p, s in before}  # type: ignore[misc]
            if before != result:
                return None
        return idiom

    def _is_row_and_more(self, node: ast.Subscript) -> bool:
        """As `x[0, :3]` is."""
        items = node.slice.elts if isinstance(node.slice, ast.Tuple) else []
        has_arrays = any(map(self._facts.is_bare, items))
        is_array = {path for path, _ in self._facts.shapes(node.value)} == {()}
        return len(items) > 1 and _is_number(items[0]) and is_array and not has_arrays

    def _form(self, node: ast.AST) -> Idiom | None:
        if isinstance(node, ast.Subscript):
            items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            is_row = _is_number(items[0]) and _take_everything(items[1:])
            is_row = is_row and self._facts.is_bare(node.value)
            return Idiom(FIRST, (node.value,)) if is_row else None
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.MatMult):
            return self._elementwise([node.left, node.right])
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return self._elementwise([node.operand])
        return self._of_call(node) if isinstance(node, ast.Call) else None

    def _of_call(self, node: ast.Call) -> Idiom | None:
        is_reshape = getattr(node.func, "attr", "") == "reshape" and not self._array_function(node)
        if not is_reshape and any(isinstance(x, ast.Starred) for x in node.args):
            return None
        if (function := self._function(node.func)) is not None:
            return self._applied(function, node)
        name = self._project.dotted(node.func)
        if name in TREE_MAPS:
            return self._over_leaves(node)
        if name.startswith(_ARRAYS) or name == "jax.lax.broadcast":
            word, given = name.rpartition(".")[2], node.args
        elif not name and isinstance(node.func, ast.Attribute):
            word, given = node.func.attr, [node.func.value, *node.args]
        else:
            word, given = "", node.args
        if not given:
            return None
        others = [*given[1:], *(keyword.value for keyword in node.keywords)]
        if not all(map(self._is_harmless, others)):
            return None
        if name in _LIBRARY:
            is_default = _LIBRARY[name] == COPIES or not others
            return Idiom(_LIBRARY[name], (given[0],)) if is_default else None
        if name == "jax.device_put_sharded" and (copied := self._repeated(given[0])):
            return Idiom(COPIES, (copied,))
        if name == "jax.device_put_sharded":
            return self._cut(given[0])
        if found := self._array_form(word, given, node):
            return found
        if word == "astype" or (word in ("asarray", "array") and others):
            return Idiom(SAME, (given[0],))
        return None if others else self._of_one_operand(name, word, given[0])

    def _of_one_operand(self, name: str, word: str, operand: ast.AST) -> Idiom | None:
        if name in _CASTS or (word == "block_until_ready" and not name):
            return Idiom(SAME, (operand,), is_cast=True, to_host=name in TO_HOST)
        return Idiom(SAME, (operand,)) if word in _ELEMENTWISE or name == "copy.deepcopy" else None

    def _array_form(self, word: str, given: Sequence[ast.expr], call: ast.Call) -> Idiom | None:
        """The shapes will show whether the new axis is the first, and has a row for each device."""
        operand, options = given[0], {k.arg: ast.unparse(k.value) for k in call.keywords}
        is_first_axis = options in ({}, {"axis": "0"})
        if word in ("stack", "array", "asarray") and len(given) == 1 and is_first_axis:
            if copied := self._repeated(operand):
                return Idiom(COPIES, (copied,))
            if self._array_function(operand) == "split":
                return self._cut(operand)
        if word == "reshape" and not options:
            return Idiom(SPLIT, (operand,))
        if word in ("broadcast_to", "broadcast", "tile") and not options:
            return Idiom(COPIES, (self._expanded(operand) or operand,))
        axis = options.get("axis") or (len(given) == 3 and ast.unparse(given[2]))
        if word == "repeat" and axis == "0" and (copied := self._expanded(operand)):
            return Idiom(COPIES, (copied,))
        is_of_a_number = word == "repeat" and not axis  # Any other has too many elements.
        return Idiom(COPIES, (operand,)) if is_of_a_number else None

    def _cut(self, parts: Any) -> Idiom | None:
        """For the devices' parts as `np.split(x, n)` or `list(x.reshape(n, -1))` gives them."""
        if not isinstance(parts, ast.Call) or parts.keywords:
            return None
        if self._array_function(parts) == "split" and len(parts.args) == 2:
            return Idiom(SPLIT, (parts.args[0],)) if self._is_harmless(parts.args[1]) else None
        inner = ast.unparse(parts.func) == "list" and parts.args and self._form(parts.args[0])
        return inner if inner and inner.kind == SPLIT else None

    def _array_function(self, call: ast.AST) -> str:
        name = self._project.dotted(call.func) if isinstance(call, ast.Call) else ""
        return name.rpartition(".")[2] if name.startswith(_ARRAYS) else ""

    def _repeated(self, node: ast.AST) -> ast.expr | None:
        """The `x` of `[x] * n` or `[x for _ in range(n)]`."""
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            for items, count in ((node.left, node.right), (node.right, node.left)):
                is_one = isinstance(items, (ast.List, ast.Tuple)) and len(items.elts) == 1
                if is_one and self._is_harmless(count):
                    return items.elts[0]  # type: ignore[attr-defined]
        if isinstance(node, ast.ListComp) and len(node.generators) == 1:
            loop, used = node.generators[0], {ast.unparse(x) for x in ast.walk(node.elt)}
            is_constant = isinstance(loop.target, ast.Name) and loop.target.id not in used
            if is_constant and not loop.ifs and all(map(self._is_harmless, (node.elt, loop.iter))):
                return node.elt
        return None

    def _expanded(self, node: Any) -> ast.expr | None:
        """The `x` of `x[None]` or `expand_dims(x, 0)`."""
        if isinstance(node, ast.Subscript):
            first, *rest = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            is_new = is_none(first) or self._project.dotted(first).endswith(".newaxis")
            return node.value if is_new and _take_everything(rest) else None
        if self._array_function(node) != "expand_dims" or not node.args:
            return None
        return node.args[0] if literal(argument(node, 1, "axis"), int) == 0 else None

    def _elementwise(self, sides: list[ast.expr]) -> Idiom | None:
        entries = {side: self._facts.seen.get(side, set()) for side in sides}
        if any(seen.path for each in entries.values() for seen in each):
            return None  # lists, say
        arrays = [x for x in sides if any(is_array(s.token) and s.shape for s in entries[x])]
        return Idiom(SAME, tuple(arrays)) if arrays else None

    def _over_leaves(self, call: ast.Call) -> Idiom | None:
        if len(call.args) < 2 or call.keywords:
            return None
        each, *trees = call.args
        if (function := self._function(each)) is None:
            name = self._project.dotted(each)
            word = name.rpartition(".")[2] if name.startswith(_ARRAYS) else ""
            return self._of_one_operand(name, word, trees[0]) if len(trees) == 1 else None
        idiom, given = self._helper(function), dict(zip(_parameters(function), trees))
        if idiom is None or set(idiom.operands) != set(given) or len(given) < len(trees):
            return None
        return idiom._replace(operands=tuple(trees))

    def _applied(self, function: Any, call: ast.Call) -> Idiom | None:
        if (idiom := self._helper(function)) is None:
            return None
        is_method = isinstance(self._project.parent(function), ast.ClassDef)
        is_bound = is_method and not function.decorator_list
        owner = [call.func.value] if is_bound and isinstance(call.func, ast.Attribute) else []
        given: dict[Any, Any] = dict(zip(_parameters(function), [*owner, *call.args]))
        given |= {keyword.arg: keyword.value for keyword in call.keywords}
        operands = tuple(given.pop(name, None) for name in idiom.operands)
        # The shapes cannot tell whether the other arguments are the same for every row.
        has_arrays = any(self._facts.is_bare(other) for other in given.values())
        if None in operands or has_arrays or not all(map(self._is_harmless, given.values())):
            return None
        return idiom._replace(operands=operands)

    def _function(self, node: ast.AST) -> Any:
        """The one function of the project that `node` always was."""
        seen = self._facts.seen.get(node, set())
        first = next(iter(seen), None)
        return first.token[1] if first and len(seen) == 1 and first.token[0] == "code" else None

    def _helper(self, function: Any) -> Idiom | None:
        """The idiom of a function that does nothing else."""
        if function not in self._of_function:
            self._of_function[function] = None  # in case it calls itself
            self._of_function[function] = self._read(function)
        return self._of_function[function]

    def _read(self, function: Any) -> Idiom | None:
        known = {name: Idiom(SAME, (name,), is_cast=True) for name in _parameters(function)}
        chain: set[ast.AST] = set()

        def resolve(node: Any) -> Idiom | None:
            if isinstance(node, ast.Name):
                chain.add(node)
                return known.get(node.id)
            outer = self._form(node)
            return outer and _composed(outer, [resolve(operand) for operand in outer.operands])

        is_lambda = isinstance(function, ast.Lambda)
        *steps, last = [ast.Return(function.body)] if is_lambda else function.body
        has_asides = False
        for step in steps:
            target = step.targets[0] if isinstance(step, ast.Assign) else None
            if isinstance(target, ast.Name) and (idiom := resolve(step.value)):
                known[target.id] = idiom
            elif isinstance(step, ast.Assert) or (target and self._is_harmless(step)):
                stored = [x for x in ast.walk(step) if isinstance(getattr(x, "ctx", 0), ast.Store)]
                if any(getattr(x, "id", "") in known or not isinstance(x, _NAMES) for x in stored):
                    return None
                has_asides = True
            elif not (isinstance(step, ast.FunctionDef) or _is_docstring(step)):
                return None
        result = resolve(last.value) if isinstance(last, ast.Return) else None
        if result and result.kind == SAME:  # It stays, so nothing else in it may read the operands.
            others = (x for x in _below(function) if x not in chain)
            if has_asides or any(self._reads(x, result.operands, function) for x in others):
                return None
        return result

    def _reads(self, node: ast.AST, parameters: Sequence[str], function: ast.AST) -> bool:
        """Whether `node` is one of them, and more than its dtype is read."""
        if not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)):
            return False
        return (
            node.id in parameters
            and self._project.home(function).scopes.owner(node.id, node) is function
            and getattr(self._project.parent(node), "attr", "") != "dtype"
        )

    def _is_harmless(self, node: ast.AST) -> bool:
        """Whether leaving it out loses nothing but its value."""
        calls = (x.func for x in ast.walk(node) if isinstance(x, ast.Call))
        names = (self._project.dotted(x) or getattr(x, "id", "") for x in calls)
        has_effects = any(isinstance(x, _WITH_EFFECTS) for x in ast.walk(node))
        return not has_effects and all(name in _HARMLESS_CALLS for name in names)


def is_filled(project: Project, node: Any) -> bool:
    """As `jnp.zeros((n, 3))` and `np.full(n, 0.1)` are, whose rows are equal."""
    name = project.dotted(node.func) if isinstance(node, ast.Call) and node.args else ""
    if not name.startswith(_ARRAYS) or name.rpartition(".")[2] not in ("zeros", "ones", "full"):
        return False
    return without_first_size(project, node.args[0]) is not None and (
        not name.endswith("full") or len(node.args) > 1
    )


def without_first_size(project: Project, shape: ast.expr) -> str | None:
    """The source of a shape, less its first axis."""
    text: Callable[[ast.AST], str] = project.home(shape).text.of
    if isinstance(shape, (ast.Tuple, ast.List)) and shape.elts:
        first, *rest = shape.elts
        ending = "," * (len(rest) == 1)
        return None if isinstance(first, ast.Starred) else f"({', '.join(map(text, rest))}{ending})"
    if isinstance(shape, ast.BinOp):
        is_sum = isinstance(shape.op, ast.Add) and isinstance(shape.left, ast.Tuple)
        is_prefixed = is_sum and without_first_size(project, shape.left) == "()"
        return text(shape.right) if is_prefixed else None
    return "()"


def _composed(outer: Idiom, inner: list[Idiom | None]) -> Idiom | None:
    parts = [idiom for idiom in inner if idiom]
    if len(parts) < len(inner):
        return None
    operands = tuple(dict.fromkeys(name for idiom in parts for name in idiom.operands))
    steps = [outer, *parts]
    changes = [idiom for idiom in steps if not idiom.is_cast]
    if all(idiom.kind == SAME for idiom in steps):
        return Idiom(SAME, operands, not changes, outer.to_host)
    to_host = outer.to_host or (not outer.is_cast and parts[0].to_host)
    return Idiom(changes[0].kind, operands, to_host=to_host) if len(changes) == 1 else None


def _is_number(node: ast.AST) -> bool:
    is_negative = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
    return literal(node.operand if is_negative else node, int) is not None  # type: ignore[attr-defined]


def _take_everything(indices: Sequence[ast.AST]) -> bool:
    return all(ast.unparse(index) in ("...", ":") for index in indices)


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _parameters(function: Any) -> list[str]:
    return [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]


def _below(function: Any) -> list[ast.AST]:
    body = function.body if isinstance(function.body, list) else [function.body]
    return [node for part in body for node in ast.walk(part)]
