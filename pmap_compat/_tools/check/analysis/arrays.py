"""Which expressions are surely one array, and not a tuple or another container of arrays."""

from __future__ import annotations

import ast

from pmap_compat._tools.check.analysis.flow import Flow
from pmap_compat._tools.source.memo import Follower, followed
from pmap_compat._tools.source.names import Names
from pmap_compat._tools.source.tree import Tree, argument, literal

# As functions of NumPy or JAX, and as methods.
_GIVE_ONE_ARRAY = frozenset(
    """abs all any arange argmax argmin array asarray astype axis_index clip concatenate cos cumsum
    dot einsum exp full log log_softmax matmul max maximum mean min minimum norm normal ones
    ones_like prod relu reshape sigmoid sin softmax sqrt square squeeze stack std sum tanh uniform
    var zeros zeros_like""".split()  # noqa: SIM905
)
_KEEP_STRUCTURE = frozenset(
    f"jax.lax.{name}" for name in ("all_gather", "pmax", "pmean", "pmin", "ppermute", "psum")
)


class Arrays(Follower):
    def __init__(self, tree: Tree, names: Names, flow: Flow) -> None:
        super().__init__()
        self._tree, self._names, self._flow = tree, names, flow

    @followed
    def is_array(self, node: ast.AST) -> bool:
        if isinstance(node, ast.BinOp):  # tuples can be added and repeated too
            sides = node.left, node.right
            if isinstance(node.op, (ast.Add, ast.Mult)):
                return not any(
                    isinstance(self._names.value(s), (ast.Tuple, ast.List)) for s in sides
                )
            return not isinstance(node.op, ast.BitOr)
        if isinstance(node, (ast.UnaryOp, ast.Compare)):
            return True
        if isinstance(node, ast.Constant):
            return isinstance(node.value, (int, float))
        if isinstance(node, ast.Call):
            callee = self._names.callee(node)
            if callee in _KEEP_STRUCTURE:
                return bool(self.is_array(argument(node, 0, "x")))
            if callee:
                in_library = callee.startswith(("jax.", "numpy.")) and ".tree" not in callee
                return in_library and callee.rpartition(".")[2] in _GIVE_ONE_ARRAY
            if getattr(node.func, "attr", None) in _GIVE_ONE_ARRAY:
                return True
        sources = self._flow.sources(node)
        return all(map(self.is_array, sources)) if sources else self._is_loss(node)

    def _is_loss(self, node: ast.AST) -> bool:
        """The `loss` of `loss, grads = value_and_grad(f)(x)`, or of `(loss, aux), grads = ...`."""
        depth = 0
        while isinstance(parent := self._tree.parents[node], ast.Tuple) and parent.elts[0] is node:
            node, depth = parent, depth + 1
        call = self._names.assigned(node) if depth else None
        maker = self._names.value(call.func) if isinstance(call, ast.Call) else None
        if not isinstance(maker, ast.Call) or self._names.callee(maker) != "jax.value_and_grad":
            return False
        has_aux = argument(maker, 2, "has_aux")
        return depth == (2 if has_aux and literal(has_aux, bool) is not False else 1)
