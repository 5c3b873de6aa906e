"""The values of real calls, on the host, with the rows of all processes."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from pmap_compat import sharding
from pmap_compat._tools.migrate.explain.survey import Leaf, Survey
from pmap_compat._tools.trace.reading import is_global, read_pieces, to_host


class Sample(NamedTuple):
    """Each leaf has a leading axis for each level of the nest, of size 1 if its rows are equal."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


def read(values: Sequence[Any], leaves: Sequence[Leaf], survey: Survey) -> list[np.ndarray]:
    rows = [_local_rows(value, leaf) for value, leaf in zip(values, leaves)]
    if not survey.spans_processes or not rows:
        return rows
    digests = b"".join(hashlib.sha256(x.tobytes()).digest() for x in rows)
    mine = np.frombuffer(digests, np.uint8).reshape(len(rows), -1)
    every = gather(np.column_stack([mine, [x.shape[0] > 1 for x in rows]]).astype(np.uint8), survey)
    differs = (every != every[0]).any(axis=(0, 2)) | every[:, :, -1].any(axis=0)
    local = survey.sizes[0] // len(every), *survey.sizes[1:]
    return [
        _compact(np.concatenate(gather(expanded(x, local), survey)), len(local)) if wide else x
        for x, wide in zip(rows, differs)
    ]


def expanded(rows: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    return np.broadcast_to(rows, (*sizes, *rows.shape[len(sizes) :]))


def varies(rows: np.ndarray, depth: int) -> bool:
    return rows.shape[:depth] != (1,) * depth


def gather(x: np.ndarray, survey: Survey) -> np.ndarray:
    """The `x` of each process that takes part in the map, stacked. All of them must call this."""
    if not survey.spans_processes or not x.size:
        return x[None]
    mesh = Mesh(list({d.process_index: d for d in survey.devices}.values()), ("process",))
    data = np.frombuffer(x.tobytes(), np.uint8)[None]  # JAX would narrow 64-bit numbers
    share = jax.jit(_identity, out_shardings=sharding.replicated(mesh))
    ((_, every),) = read_pieces(share(sharding.device_put(data, sharding.first_dim(mesh))))
    return np.frombuffer(every.tobytes(), x.dtype).reshape(mesh.size, *x.shape)


def _identity(x: jax.Array) -> jax.Array:
    return x


def _local_rows(value: Any, leaf: Leaf) -> np.ndarray:
    numbers = to_host(value, as_arguments=True)
    if numbers is None or is_global(value):
        raise ValueError("a value is a global array already, or no array at all")
    mapped = [axis for axis in leaf.placement if axis is not None]
    rows = np.moveaxis(numbers[1], mapped, range(len(mapped)))
    rows = np.expand_dims(rows, tuple(i for i, axis in enumerate(leaf.placement) if axis is None))
    return _compact(rows, len(leaf.placement))


def _compact(rows: np.ndarray, depth: int) -> np.ndarray:
    for level in range(depth):
        first = rows.take([0], level)
        if ((rows == first) | ((rows != rows) & (first != first))).all():
            rows = first
    return np.array(rows)  # a copy: the program may reuse its NumPy arrays
