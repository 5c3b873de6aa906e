"""Copy a pytree to the host as a list of nodes, leaving its arrays as they were."""

from __future__ import annotations

import enum
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pmap_compat import _events
from pmap_compat._tools.baseline.model import Array, Node
from pmap_compat._tools.baseline.summary import sample_positions, summarize

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_LONGEST_TEXT = 10_000


def capture(
    tree: Any, root: str, *, max_elements: int | None = None, as_arguments: bool = False
) -> tuple[Node, ...]:
    """Describe every node of `tree`, with a unique path that begins with `root`.

    With `as_arguments`, NumPy and Python numbers take the dtype that JAX would give them.
    """
    nodes = []
    seen: Counter[str] = Counter()
    for path, node, is_leaf in walk(tree, root):
        seen[path] += 1
        if seen[path] > 1:
            path = f"{path}#{seen[path]}"
        if not is_leaf:
            nodes.append(Node(path, type(node).__name__))
        elif (numbers := to_host(node, as_arguments=as_arguments)) is None:
            nodes.append(Node(path, describe(node) or f"{type(node).__name__} object"))
        else:
            dtype, values = numbers
            nodes.append(Node(path, dtype, pack(values, max_elements)))
    return tuple(nodes)


def walk(tree: Any, path: str) -> Iterator[tuple[str, Any, bool]]:
    """Yield (path, node, whether it is a leaf), parents first.

    The text of a treedef would be simpler, but it holds addresses and changes with JAX's version.
    """
    visits = iter([False])  # the root is visited first, and all that follows is a child of it
    children, _ = jax.tree_util.tree_flatten_with_path(tree, lambda _: next(visits, True))
    is_leaf = len(children) == 1 and not children[0][0]
    yield path, tree, is_leaf
    if not is_leaf:
        for keys, child in children:
            yield from walk(child, path + _ADDRESS.sub("", jax.tree_util.keystr(keys)))


def describe(leaf: Any) -> str | None:
    """The value of a leaf that is not an array, if it has one that is the same in every run."""
    if isinstance(leaf, enum.Enum):
        return f"{type(leaf).__name__}.{leaf.name}"
    if isinstance(leaf, (str, bytes, int, np.dtype)):
        return repr(leaf)[:_LONGEST_TEXT]
    return None


def to_host(leaf: Any, *, as_arguments: bool = False) -> tuple[str, np.ndarray] | None:
    """A leaf's dtype and its values in a plain NumPy type, or None if it holds no numbers."""
    if isinstance(leaf, jax.Array):
        with _events.muted(), jax.transfer_guard("allow"):
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return str(leaf.dtype), _read_shards(jax.random.key_data(leaf))
            values = _read_shards(leaf)
    elif isinstance(leaf, (bool, int, float, complex)) or _is_array_like(leaf):
        values = np.asarray(leaf)
        if as_arguments and values.dtype.kind in "fc":
            with np.errstate(over="ignore"):
                values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
        elif as_arguments and values.dtype.kind in "iu":
            narrowed = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
            values = narrowed if np.array_equal(narrowed, values) else values
    else:
        return None
    if values.dtype == jax.dtypes.float0:
        return "float0", np.zeros(values.shape, bool)
    storage = _storage_type(values.dtype)
    return None if storage is None else (values.dtype.name, values.astype(storage, copy=False))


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


def _is_array_like(leaf: Any) -> bool:
    # JAX has NumPy look-alikes of its own for literals; a class such as np.float32 is not one.
    return hasattr(type(leaf), "__array__") and isinstance(getattr(leaf, "dtype", None), np.dtype)


def _storage_type(dtype: np.dtype) -> np.dtype | None:
    if issubclass(dtype.type, (np.bool_, np.number)) and dtype.kind in "biufc":
        return dtype.newbyteorder("<") if dtype.char not in "gG" else None
    if jax.dtypes.issubdtype(dtype, np.floating):  # bfloat16 and the 8-bit floats
        return np.dtype("<f4")
    if dtype.kind != "m" and jax.dtypes.issubdtype(dtype, np.integer):  # int4 and the like
        return np.dtype("i1")
    return None


def _read_shards(array: jax.Array) -> np.ndarray:
    """The whole array or, if other processes hold parts of it, the local shards stacked."""
    if not isinstance(array, jax.Array):  # a key may wrap a NumPy array
        return np.asarray(array)
    shards = {str(shard.index): shard for shard in array.addressable_shards}.values()
    if not array.is_fully_addressable:
        return np.array([_read(shard.data) for shard in shards], array.dtype)
    whole = np.empty(array.shape, array.dtype)
    for shard in shards:
        whole[shard.index] = _read(shard.data)
    return whole


def _read(shard: Any) -> np.ndarray:
    # NumPy's view is cached on the array that it came from. On the program's own array it would
    # pin host memory and could stop a later call from donating the buffer.
    if shard.dtype == jax.dtypes.float0:
        return np.zeros(shard.shape, shard.dtype)
    return np.asarray(jax.device_put(shard, may_alias=False))
