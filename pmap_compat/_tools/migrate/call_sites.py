"""The lines around a call that add or remove pmap's leading axis, found by reading its files."""

from __future__ import annotations

import ast
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pmap_compat._roles.trees import BATCH, REPLICATED, ROWS

Place = tuple[str, int]


class Edit(NamedTuple):
    role: str  # of the values that it is for
    advice: str


_REPLICATE = Edit(REPLICATED, "place it with jax.device_put(value, NamedSharding(mesh, P()))")
_FIRST_ROW = Edit(REPLICATED, "use the value itself, without taking its first row")
_SPLIT = Edit(BATCH, "pass the batch as it is, without the axis for devices")
_SPLIT_GLOBAL = Edit(
    BATCH,
    "drop the axis for devices, and join the processes' parts with "
    "jax.make_array_from_process_local_data(NamedSharding(mesh, P(mesh.axis_names)), part)",
)
_MERGE = Edit(BATCH, "use the result itself, which is one batch already")
_HELPERS = {
    "replicate": _REPLICATE,
    "device_put_replicated": _REPLICATE,
    "bcast_local_devices": _REPLICATE,
    "unreplicate": _FIRST_ROW,
    "get_first": _FIRST_ROW,
    "shard": _SPLIT,
    "device_put_sharded": _SPLIT,
    "prefetch_to_device": _SPLIT,
    "unshard": _MERGE,
}
_DEVICE_COUNT = re.compile(r"device|n_?dev|replica", re.IGNORECASE)


def changes(
    stack: Sequence[Place],
    homes: Sequence[str],
    arguments: Sequence[set[str]],
    results: Sequence[set[str]],
    spans_processes: bool,
) -> Iterator[tuple[Place, str]]:
    """`stack` is the call and its callers, and `homes` are the files that define and map it.

    The sets hold the roles within each value.
    """
    roles = set().union(*arguments, *results)
    variables: dict[str, set[str]] = defaultdict(set)
    for file in dict.fromkeys([*(file for file, _ in stack), *homes]):
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):  # a notebook's cell may hold magics
            continue
        statements = [node for node in ast.walk(tree) if _is_simple(node)]
        if stack and file == stack[0][0]:
            _tie(variables, statements, stack[0][1], arguments, results)
        found: dict[tuple[int, str], None] = {}
        for statement in statements:
            tied = _roles_of(statement, variables)
            for node in ast.walk(statement):
                edit = _edit(node, variables, tied)
                if edit and edit.role in roles and (edit.role in tied or ROWS not in tied):
                    advice = (_SPLIT_GLOBAL if edit is _SPLIT and spans_processes else edit).advice
                    if edit.role == REPLICATED and ROWS in _roles_of(node, variables):
                        advice += ", except for its parts with the role rows, which stay as now"
                    found[node.lineno, advice] = None  # type: ignore[attr-defined]
        yield from (((file, line), advice) for line, advice in sorted(found))


def _is_simple(node: ast.AST) -> bool:
    return isinstance(node, ast.stmt) and not hasattr(node, "body") and not hasattr(node, "cases")


def _names(node: ast.AST) -> set[str]:
    """The variables in it, and the attributes of `self`; not the functions that it calls."""
    if isinstance(node, ast.Name) or re.fullmatch(r"self\.\w+", _text(node)):
        return {ast.unparse(node)}
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call) and not _callee(node).startswith(("reshape", "astype", "item")):
        parts.remove(node.func)
    return set().union(*map(_names, parts))


def _roles_of(node: ast.AST, variables: dict[str, set[str]]) -> set[str]:
    return set().union(*(variables.get(name, ()) for name in _names(node)))


def _text(node: ast.AST) -> str:
    return ast.unparse(node) if isinstance(node, ast.Attribute) else ""


def _callee(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def _tie(
    variables: dict[str, set[str]],
    statements: Sequence[ast.AST],
    line: int,
    arguments: Sequence[set[str]],
    results: Sequence[set[str]],
) -> None:
    """Note the roles of the variables that the call at `line` reads and assigns."""

    def tie(nodes: Sequence[ast.AST], roles: Sequence[set[str]]) -> None:
        is_paired = len(nodes) == len(roles) and not any(isinstance(x, ast.Starred) for x in nodes)
        for i, node in enumerate(nodes):
            for name in _names(node):
                variables[name] |= roles[i] if is_paired else set().union(*roles)

    for statement in statements:
        if statement.lineno <= line <= statement.end_lineno:  # type: ignore[attr-defined]
            calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
            passed = [
                [*call.args, *sorted(call.keywords, key=lambda k: k.arg or "")] for call in calls
            ]
            tie(min(passed, key=lambda x: abs(len(x) - len(arguments)), default=[]), arguments)
            for target in getattr(statement, "targets", ()):
                tie(getattr(target, "elts", [target]), results)


def _edit(node: ast.AST, variables: dict[str, set[str]], tied: set[str]) -> Edit | None:
    if isinstance(node, ast.Subscript) and _is_first(node):
        roles = _roles_of(node.value, variables)
        is_shape = _text(node.value).endswith(".shape")
        return _FIRST_ROW if REPLICATED in roles and not is_shape else None
    if not isinstance(node, ast.Call):
        return None
    name = _callee(node)
    if name in ("map", "tree_map") and node.args and isinstance(node.args[0], ast.Lambda):
        return _FIRST_ROW if _is_first(node.args[0].body) else None
    counts_devices = any(_DEVICE_COUNT.search(ast.unparse(arg)) for arg in node.args)
    has_free_size = any("-1" in ast.unparse(arg) for arg in node.args)
    if name == "reshape" and (counts_devices or (BATCH in tied and has_free_size)):
        return (
            _MERGE
            if node.args and ast.unparse(node.args[0]).lstrip("(").startswith("-1")
            else _SPLIT
        )
    if name in ("stack", "broadcast_to", "tile") and (counts_devices or tied == {REPLICATED}):
        return _REPLICATE
    return _HELPERS.get(name)


def _is_first(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and bool(
        re.fullmatch(r"\(?0(, (0|\.\.\.))*\)?", ast.unparse(node.slice))
    )
