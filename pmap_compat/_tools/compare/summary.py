"""The rule for arrays too large to store: digests, an even sample, and weighted block sums.

Every constant and formula here is part of the file format.
"""

from __future__ import annotations

import hashlib
import math

import numpy as np

from pmap_compat._tools.compare.model import Summary

SAMPLE_SIZE = 1024
_MOST_BLOCKS = 512
BLOCK_COLUMNS = 4


def block_length(size: int) -> int:
    return -(-size // _MOST_BLOCKS)


def block_count(size: int) -> int:
    return -(-size // block_length(size))


def sample_positions(size: int) -> np.ndarray:
    """One position in each of many equal stretches, jittered so as not to follow a column."""
    count = min(size, SAMPLE_SIZE)
    edges = np.array([i * size // count for i in range(count + 1)], np.uint64)
    return (edges[:-1] + _scramble(count) % np.diff(edges)).astype(np.int64)


def summarize(flat: np.ndarray) -> Summary:
    """Summarize a contiguous vector. Integers must match exactly, so a digest does for them."""
    if flat.dtype.kind not in "fc":
        return Summary(hashlib.sha256(flat.data).hexdigest(), "", b"")
    length = block_length(flat.size)
    weights = _weights(length * (2 if flat.dtype.kind == "c" else 1))
    digest, nonfinite, rows = hashlib.sha256(), hashlib.sha256(), []
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, length):
            block = flat[start : start + length].view(flat.real.dtype) + 0  # -0.0 becomes 0.0
            if not (finite := np.isfinite(block)).all():
                classes = np.isnan(block) + 2 * (block == np.inf) + 3 * (block == -np.inf)
                nonfinite.update(start.to_bytes(8, "little") + classes.astype(np.uint8).tobytes())
                block[~finite] = 0
            digest.update(block.data)
            rows.append(_block_row(block.astype(np.float64, copy=False), weights))
    return Summary(digest.hexdigest(), nonfinite.hexdigest(), np.array(rows, "<f8").tobytes())


def _block_row(block: np.ndarray, weights: np.ndarray) -> list[float]:
    """The peak, the norm and the two weighted sums of a block, which this overwrites."""
    peak = float(max(block.max(), -block.min()))
    sums = weights[:, : block.size] @ block
    block /= peak or 1.0  # so that squares neither overflow nor vanish
    return [peak, peak * math.sqrt(block @ block), *sums]


def _weights(length: int) -> np.ndarray:
    """Two rows of weights with random signs and sizes in [0.5, 1): no position goes unheard."""
    bits = _scramble(2 * length).reshape(2, length)
    sizes = 0.5 + (bits >> np.uint64(12)) * 2.0**-53
    return np.where(bits & np.uint64(1), -sizes, sizes)


def _scramble(count: int) -> np.ndarray:
    """Pseudo-random 64-bit numbers that, unlike NumPy's generators, can never change."""
    return np.frombuffer(hashlib.shake_128(b"pmap-compat").digest(8 * count), "<u8")
