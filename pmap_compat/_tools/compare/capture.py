"""Describe a pytree as a list of nodes, with its arrays copied to the host."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from pmap_compat._roles.trees import children, name_of
from pmap_compat._tools.compare.model import STATIC_FIELD, Array, Node
from pmap_compat._tools.compare.relayout import as_recorded
from pmap_compat._tools.compare.summary import sample_positions, summarize
from pmap_compat._tools.trace.reading import to_host

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_LONGEST_TEXT = 10_000
_DEEPEST_FIELD = 8


def capture(
    tree: Any,
    root: str,
    *,
    max_elements: int | None = None,
    as_arguments: bool = False,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
) -> tuple[Node, ...]:
    """Describe every node of `tree`, with a unique path that begins with `root`.

    With `as_arguments`, NumPy and Python numbers take the dtype that JAX would give them, and
    static fields are left out. `shapes` gives, by path, the layouts to bring global arrays into.
    """
    nodes = []
    for path, node, is_leaf in walk(tree, root):
        if not is_leaf:
            nodes.append(Node(path, type(node).__name__))
            if not as_arguments:
                nodes += _static_fields(path, node)
        elif (numbers := to_host(node, as_arguments=as_arguments)) is None:
            nodes.append(Node(path, describe(node) or f"{type(node).__name__} object"))
        else:
            dtype, values = numbers
            if shapes is not None and path in shapes:
                values = as_recorded(node, values, shapes[path])
            nodes.append(Node(path, dtype, pack(values, max_elements)))
    return tuple(nodes)


def walk(tree: Any, root: str) -> Iterator[tuple[str, Any, bool]]:
    """Yield (a unique path, node, whether it is a leaf), parents first.

    The text of a treedef would be simpler, but it holds addresses and changes with JAX's version.
    """
    seen: Counter[str] = Counter()
    waiting = [(root, tree)]
    while waiting:
        path, node = waiting.pop()
        seen[path] += 1
        parts = children(node)
        yield (f"{path}#{seen[path]}" if seen[path] > 1 else path), node, parts is None
        waiting += [(path + _ADDRESS.sub("", str(key)), x) for key, x in reversed(parts or [])]


def describe(leaf: Any) -> str | None:
    """The value of a leaf that is not an array, if it has one that is the same in every run."""
    if isinstance(leaf, enum.Enum):
        return f"{type(leaf).__name__}.{leaf.name}"
    if isinstance(leaf, (str, bytes, int, np.dtype)):
        return repr(leaf)[:_LONGEST_TEXT]
    return None


def pack(values: np.ndarray, max_elements: int | None) -> Array:
    flat = np.ascontiguousarray(values).reshape(-1)
    storage = values.dtype.str
    if max_elements is not None and flat.size > max_elements:
        sample = flat[sample_positions(flat.size)].tobytes()
        return Array(values.shape, storage, sample, summary=summarize(flat))
    data = flat.tobytes()
    rows = len(values) if values.ndim and values.size else 1
    first_row = data[: len(data) // rows]
    if first_row * rows == data:
        return Array(values.shape, storage, first_row, copies=rows)
    return Array(values.shape, storage, data)


def _static_fields(path: str, node: Any) -> list[Node]:
    """What a custom pytree node holds besides its children."""
    if node is None or isinstance(node, (tuple, list, dict)):
        return []
    if dataclasses.is_dataclass(node):
        dynamic = {name_of(key) for key, _ in children(node) or ()}
        names = [field.name for field in dataclasses.fields(node) if field.name not in dynamic]
        fields = {f"{path}.{name}": getattr(node, name, None) for name in names}
    else:
        data = jax.tree.structure(node).node_data()[1]
        fields = {} if data is None else {f"{path}.<static>": data}
    texts = {where: _static_text(value)[:_LONGEST_TEXT] for where, value in fields.items()}
    return [Node(where, STATIC_FIELD + text) for where, text in texts.items()]


def _static_text(value: Any, depth: int = 0) -> str:
    """Plain data by value. Functions and other objects have none that survives a run."""
    if depth > _DEEPEST_FIELD:
        return "..."
    if value is None or isinstance(value, (float, complex, np.generic)):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        value = frozenset(_static_text(item, depth + 1) for item in value.items())
        return f"{{{', '.join(sorted(value))}}}"
    if isinstance(value, (tuple, list, set, frozenset)):
        items = [_static_text(item, depth + 1) for item in value]
        return f"({', '.join(items if isinstance(value, (tuple, list)) else sorted(items))})"
    return describe(value) or (value.__name__ if isinstance(value, type) else "...")
