"""Which values have one row per device: pmap results, replicated trees, and parts of either."""

from __future__ import annotations

import ast
from typing import NamedTuple

from pmap_compat._tools.check.analysis.flow import Flow
from pmap_compat._tools.check.analysis.pmaps import Pmaps
from pmap_compat._tools.source.memo import Follower, followed
from pmap_compat._tools.source.names import Names, element
from pmap_compat._tools.source.tree import Tree, argument, literal

_REPLICATORS = frozenset(
    {"jax.device_put_replicated", "pmap_compat.device_put_replicated"}
    | {"pmap_compat.replicate", "flax.jax_utils.replicate", "pmap_compat.shard"}
)
_STACKERS = frozenset({"jax.device_put_sharded", "pmap_compat.device_put_sharded"})
_ARRAY_ATTRIBUTES = frozenset(
    {"T", "mT", "at", "aval", "device", "dtype", "flat", "ndim", "shape", "sharding", "size"}
    | {"addressable_shards", "device_buffers", "global_shards"}
)
_DISPLAYS = (ast.Tuple, ast.List, ast.Dict, ast.ListComp, ast.DictComp)
_CONTAINER_MAKERS = frozenset({"dict", "list", "tuple", "sorted"})
_RETURN_PAIRS = frozenset({"jax.value_and_grad", "jax.jvp", "jax.vjp", "jax.lax.scan"})


class Result(NamedTuple):
    container: ast.AST | None = None  # what shows that it is a tuple, list or dict, not an array
    on_every_path: bool = True
    rows: tuple[ast.AST | None, ...] = (None,)  # what may have made one row; None if unknown


class Results(Follower):
    def __init__(self, tree: Tree, names: Names, flow: Flow, pmaps: Pmaps) -> None:
        super().__init__()
        self._tree, self._names, self._flow, self._pmaps = tree, names, flow, pmaps

    @followed
    def of(self, node: ast.AST) -> Result | None:
        parent = self._tree.parents[node]
        if isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(parent, (ast.Tuple, ast.List)) and not self._names.assigned(node):
                return self._unpacked(node, parent)
            return self.of(self._names.assigned(node))
        if isinstance(node, ast.Call):
            return self._returned(node)
        if isinstance(node, ast.Subscript):
            return self._item(self.of(node.value), node.slice)
        if isinstance(node, (ast.Tuple, ast.List, ast.Dict)):
            items = node.values if isinstance(node, ast.Dict) else node.elts
            return Result(node) if items and all(map(self.of, items)) else None
        if sources := self._flow.sources(node):
            return self._merged(sources)
        if isinstance(node, ast.Attribute) and node.attr not in _ARRAY_ATTRIBUTES:
            whole = self.of(node.value)
            return whole and whole._replace(container=None, rows=(None,))
        return None

    def _returned(self, call: ast.Call) -> Result | None:
        callee = self._names.callee(call)
        if callee in _REPLICATORS:
            return self._part(Result(), argument(call, 0, None))
        if callee in _STACKERS:
            shards = self._names.value(argument(call, 0, "shards"))
            first = shards.elt if isinstance(shards, ast.ListComp) else element(shards, 0)
            return self._part(Result(), first)
        if callee == "jax.block_until_ready":
            return self.of(argument(call, 0, "x"))
        if callee:
            return None
        if isinstance(call.func, ast.Attribute) and call.func.attr == "block_until_ready":
            return self.of(call.func.value)
        if pmap := self._pmaps.mapped(call.func):
            if not pmap.maps_first_axis:
                return None
            function = self._flow.function(self._pmaps.unwrapped(pmap.function))
            # Another decorator may change what the function returns.
            is_plain = set(getattr(function, "decorator_list", ())) <= {pmap.site}
            rows = self._flow.returns(function) if function and is_plain else []
            return Result(self._container_returned_by(pmap.function), rows=tuple(rows) or (None,))
        return self._merged(self._flow.sources(call))

    def _merged(self, sources: list[ast.AST]) -> Result | None:
        if len(sources) == 1:
            return self.of(sources[0])
        results = [result for source in sources if (result := self.of(source))]
        if not results:
            return None
        containers = (result.container for result in results if result.container)
        certain = len(results) == len(sources) and all(r.on_every_path for r in results)
        return Result(
            next(containers, None), certain, tuple({r for result in results for r in result.rows})
        )

    def _unpacked(self, target: ast.AST, targets: ast.Tuple | ast.List) -> Result | None:
        if (whole := self.of(targets)) is None:
            return None
        index = targets.elts.index(target)  # type: ignore[arg-type]
        part = element(whole.container, index, len(targets.elts))
        return self._part(whole, part)

    def _item(self, whole: Result | None, index: ast.expr) -> Result | None:
        if whole is None:
            return None
        container, part = whole.container, None
        if isinstance(container, ast.Dict) and isinstance(index, ast.Constant):
            for key, value in zip(container.keys, container.values):
                if isinstance(key, ast.Constant) and key.value == index.value:
                    part = value
        elif isinstance(container, (ast.ListComp, ast.DictComp)):
            part = container.elt if isinstance(container, ast.ListComp) else container.value
        elif container and (position := literal(index, int)) is not None:
            part = element(container, position)
        elif literal(index, str) is None:
            return None  # rows of an array, or something that we cannot follow
        return self._part(whole, part)

    def _part(self, whole: Result, row: ast.AST | None) -> Result:
        # With several sources, the part was taken from just one of them.
        rows = (row if len(whole.rows) == 1 else None,)
        return whole._replace(container=self.container(row), rows=rows)

    @followed
    def container(self, node: ast.AST) -> ast.AST | None:
        if isinstance(node, _DISPLAYS):
            return node
        if isinstance(node, ast.Call):
            if getattr(node.func, "id", None) in _CONTAINER_MAKERS:
                return node
            if self._names.callee(node) in _RETURN_PAIRS:
                return node
            return self._container_returned_by(node.func)
        return next(filter(None, map(self.container, self._flow.sources(node))), None)

    @followed
    def _container_returned_by(self, node: ast.AST) -> ast.AST | None:
        inner = self._pmaps.unwrapped(node)
        if self._names.callee(value := self._names.value(inner)) in _RETURN_PAIRS:
            return value
        if function := self._flow.function(inner):
            return next(filter(None, map(self.container, self._flow.returns(function))), None)
        pmap = self._pmaps.mapped(inner)
        return self._container_returned_by(pmap.function) if pmap else None
