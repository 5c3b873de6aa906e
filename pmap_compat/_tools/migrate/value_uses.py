"""What the code does with a value that it has just computed or looked up."""

from __future__ import annotations

import ast
import enum
from collections.abc import Sequence
from typing import Any

from pmap_compat._tools.migrate.facts import Facts, is_array
from pmap_compat._tools.migrate.idioms import FIRST, SAME, TREE_MAPS, Idioms
from pmap_compat._tools.migrate.project_files import Project
from pmap_compat._tools.source.syntax import Function
from pmap_compat._tools.trace.flow import PADDING_WRAPPER, RECORD_CLASS

GET_METRICS = "flax.training.common_utils.get_metrics"


class Use(enum.Enum):
    PASSES = "hands it on, and looks at no array"
    ROW = "takes one row"
    REDUCES = "gives the same if equal rows become one, as a mean does"
    STACKS = "is Flax's get_metrics"
    READS = "needs the axis, and can be given a copy that has it"
    NEEDS_IT = "needs the axis on the value itself"


_PASSING = (
    *(ast.Tuple, ast.List, ast.Dict, ast.Expr, ast.ListComp, ast.DictComp, ast.NamedExpr),
    *(ast.arguments, ast.Await),
)
_REDUCTIONS = {"mean", "max", "min", "amax", "amin", "all", "any", "median"}
_CONTAINER_METHODS = {
    *("append", "appendleft", "clear", "copy", "extend", "get", "insert", "items", "keys", "pop"),
    *("popleft", "replace", "setdefault", "unfreeze", "update", "values", "_asdict", "_replace"),
}
# These look only at a container. Given an array, they go through its rows.
_OF_CONTAINERS = {
    "dict",
    "enumerate",
    "getattr",
    "iter",
    "len",
    "list",
    "next",
    "reversed",
    "tuple",
    "zip",
}
_OF_CONTAINERS |= {"collections.deque", "collections.OrderedDict", "itertools.cycle"}
_OF_ANYTHING = {
    *("isinstance", "hasattr", "copy.copy", "dataclasses.replace"),
    *("functools.partial", "types.SimpleNamespace", "flax.core.freeze", "flax.core.unfreeze"),
    *(f"jax.tree.{name}" for name in ("flatten", "leaves", "structure", "unflatten")),
    *(f"jax.tree_util.tree_{name}" for name in ("flatten", "leaves", "structure", "unflatten")),
}


class Uses:
    def __init__(self, project: Project, facts: Facts, idioms: Idioms) -> None:
        self._project, self._facts, self._idioms = project, facts, idioms
        self._ports = {token for mapped in facts.maps for _, token in mapped.inputs}
        calls = [node for node in facts.ran if isinstance(node, ast.Call)]
        callees = [call.func for call in calls]
        callees += [c.args[0] for c in calls if c.args and project.dotted(c.func) in TREE_MAPS]
        # What other functions return goes to a library, where we cannot see what becomes of it.
        self._called = {t[1] for x in callees for t in facts.functions(x) if t[0] == "code"}

    def of(self, node: ast.AST) -> tuple[Use, ast.AST]:
        """The use, and the expression that makes it."""
        parent: Any = self._project.parent(node)
        for _, outer in zip(range(4), self._ancestors(node)):  # past the list of `[x] * n`, say
            idiom = self._idioms.at(outer)
            if idiom and node in idiom.operands:
                return {SAME: Use.PASSES, FIRST: Use.ROW}.get(idiom.kind, Use.NEEDS_IT), outer
        if isinstance(parent, ast.keyword) and parent.arg is None and self._facts.is_bare(node):
            return Use.NEEDS_IT, parent
        if isinstance(parent, ast.Starred) and self._facts.is_bare(node):
            return Use.READS, parent
        while isinstance(parent, (ast.keyword, ast.Starred)):
            parent = self._project.parent(parent)
        return self._use(node, parent), parent

    def _ancestors(self, node: ast.AST) -> list[ast.AST]:
        return [parent for _, parent in self._project.home(node).tree.ancestry(node)]

    def _use(self, node: ast.AST, parent: Any) -> Use:
        is_bare = self._facts.is_bare(node)
        if isinstance(parent, ast.Call):
            return Use.PASSES if node is parent.func else self._as_argument(node, parent)
        if isinstance(parent, ast.Attribute):
            return self._as_owner(node, parent)
        if isinstance(parent, ast.Subscript) and node is parent.value:
            is_changed = not isinstance(parent.ctx, ast.Load)
            if isinstance(self._project.parent(parent), ast.AugAssign) and is_changed:
                return Use.NEEDS_IT
            return (Use.NEEDS_IT if is_changed else Use.READS) if is_bare else Use.PASSES
        if isinstance(parent, (ast.Return, ast.Yield, ast.Lambda)):
            function: Any = self._project.home(node).scopes.function_of(node)
            is_property = "property" in map(ast.unparse, getattr(function, "decorator_list", ()))
            return Use.PASSES if function in self._called or is_property else Use.NEEDS_IT
        if isinstance(parent, (ast.For, ast.comprehension)) and node is parent.iter:
            return Use.READS if is_bare else Use.PASSES
        if isinstance(parent, (ast.Assign, ast.AnnAssign)):
            targets = getattr(parent, "targets", None) or [parent.target]  # type: ignore[union-attr]
            return Use.PASSES if self._arrives(node, targets) else Use.NEEDS_IT
        if isinstance(parent, ast.GeneratorExp):
            return Use.PASSES if self._is_unpacked(parent) else Use.READS
        if isinstance(parent, ast.Compare) and isinstance(parent.ops[0], (ast.Is, ast.IsNot)):
            return Use.PASSES
        is_choice = isinstance(parent, ast.IfExp) and node is not parent.test
        if isinstance(parent, _PASSING) or is_choice:
            return Use.PASSES
        is_test = isinstance(parent, (ast.If, ast.IfExp, ast.While, ast.BoolOp, ast.UnaryOp))
        is_lookup = isinstance(parent, ast.Compare) and isinstance(
            parent.ops[0], (ast.In, ast.NotIn)
        )
        is_joined = isinstance(parent, ast.BinOp) and isinstance(parent.op, (ast.Add, ast.BitOr))
        if not is_bare and (
            is_test or is_lookup or (is_joined and not self._facts.is_bare(parent))
        ):
            return Use.PASSES
        return Use.READS if isinstance(parent, ast.expr) else Use.NEEDS_IT

    def _arrives(self, node: ast.AST, places: Sequence[ast.AST]) -> bool:
        """Whether its arrays were seen there afterwards: not taken apart, nor kept out of sight."""
        names = [x for place in places for x in ast.walk(place) if isinstance(x, ast.Name)]
        arrived = set().union(*map(self._facts.tokens, [*places, *names]))
        return set(filter(is_array, self._facts.tokens(node))) <= arrived

    def _is_unpacked(self, generator: ast.AST) -> bool:
        parent = self._project.parent(generator)
        if isinstance(parent, ast.Call):
            return self._name(parent) in ("tuple", "list")
        return isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Tuple)

    def _as_owner(self, node: ast.AST, attribute: ast.Attribute) -> Use:
        call = self._project.home(node).tree.call_of(attribute)
        if self._facts.is_bare(node):
            if call and attribute.attr in _REDUCTIONS and not call.args and not call.keywords:
                return Use.REDUCES
            return Use.PASSES if attribute.attr == "dtype" else Use.READS
        is_part = any(seen.path[:1] == (attribute.attr,) for seen in self._facts.seen[node])
        if not isinstance(attribute.ctx, ast.Load):
            is_updated = isinstance(self._project.parent(attribute), ast.AugAssign)
            return Use.NEEDS_IT if is_updated and self._holds_array(node, attribute) else Use.PASSES
        if is_part or attribute.attr in _CONTAINER_METHODS or self._is_own(attribute):
            return Use.PASSES
        # A static field, such as `state.apply_fn`, is no method of its owner.
        is_static = call is None and not self._facts.is_bare(attribute)
        return Use.PASSES if is_static or attribute.attr == "apply_fn" else Use.NEEDS_IT

    def _holds_array(self, node: ast.AST, attribute: ast.Attribute) -> bool:
        return any(s.path[:1] == (attribute.attr,) and s.shape for s in self._facts.seen[node])

    def _as_argument(self, node: ast.AST, call: ast.Call) -> Use:
        name, is_bare = self._name(call), self._facts.is_bare(node)
        kinds = self._facts.functions(call.func)
        if PADDING_WRAPPER in kinds:  # It pads some arguments, and hands on the others.
            return Use.PASSES if self._facts.tokens(node) <= self._ports else Use.READS
        if name in TREE_MAPS and call.args:
            return Use.PASSES if self._is_own(call.args[0]) else Use.READS
        if self._is_own(call.func) or kinds == {RECORD_CLASS} or name in _OF_ANYTHING:
            return Use.PASSES
        if name in _OF_CONTAINERS:
            return Use.READS if is_bare and name != "dict" else Use.PASSES
        if name == GET_METRICS and call.args == [node]:
            return Use.STACKS
        method = getattr(call.func, "attr", None)
        is_numpy = name.startswith(("numpy.", "jax.numpy."))
        if is_numpy and name.rpartition(".")[2] in _REDUCTIONS and not call.keywords:
            return Use.REDUCES if call.args == [node] else Use.READS
        if not name and method in _CONTAINER_METHODS and not (is_bare and method == "extend"):
            # An optimizer has an `update` too, which does not keep what it is given.
            is_kept = self._facts.tokens(node) <= self._facts.tokens(call)
            if is_kept or self._arrives(node, [call.func]):
                return Use.PASSES
        is_unpacked = isinstance(self._project.parent(node), ast.Starred)
        return Use.READS if is_unpacked or not self._hands_back(node, call) else Use.NEEDS_IT

    def _hands_back(self, node: ast.AST, call: ast.Call) -> bool:
        return any(t[0] != "other" for t in self._facts.tokens(node) & self._facts.tokens(call))

    def _is_own(self, callee: ast.AST) -> bool:
        """Whether it is always a map, or a function of the project whose body is watched."""
        kinds = self._facts.functions(callee) - {RECORD_CLASS}
        if any(seen.path for seen in self._facts.seen.get(callee, ())):  # an object with `__call__`
            kinds = {token for token in kinds if token[0] != "other"}
        return bool(kinds) and all(
            token[0] == "map" or (token[0] == "code" and token[1] not in self._idioms.helpers)
            for token in kinds
        )

    def _name(self, call: ast.Call) -> str:
        """The dotted name of an imported function, or the name of a builtin."""
        file, function = self._project.home(call), call.func
        is_builtin = isinstance(function, ast.Name) and not file.scopes.owner(function.id, function)
        return self._project.dotted(function) or (function.id if is_builtin else "")  # type: ignore[attr-defined]

    def keeps_a_map_in_sight(self, node: ast.AST) -> bool:
        """For an expression that holds a map: whether we see all the calls that come of it."""
        parent = self._project.parent(node)
        if isinstance(parent, ast.Call) and node is not parent.func:
            return self._name(parent) == "jax.jit" or self.of(node)[0] is Use.PASSES
        if isinstance(parent, ast.Attribute):
            return all(s.path for s in self._facts.seen[node] if s.token[0] == "map")
        return not isinstance(parent, Function) or self.of(node)[0] is Use.PASSES
