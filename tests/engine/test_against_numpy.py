"""Random nests of maps, on any number of devices, against collectives written in NumPy."""

import math
import random

import jax
import numpy as np
import pytest
from jax import lax

from pmap_compat import pmap
from tests.support import assert_close, needs_our_engine

pytestmark = needs_our_engine
KINDS = [
    "psum",
    "pmean",
    "pmax",
    "pmin",
    "all_gather",
    "psum_scatter",
    "all_to_all",
    "ppermute",
    "index",
]


def within_group(kind, rows, pairs, first):
    """Each member's result, from the members' values stacked in `rows`."""
    size = len(rows)
    if kind in ("psum", "pmean", "pmax", "pmin"):
        return np.stack([getattr(rows, kind[1:])(0)] * size)
    if kind == "all_gather":
        return np.stack([np.moveaxis(rows, 0, 1)] * size)
    if kind == "psum_scatter":
        return rows.sum(0)
    if kind == "all_to_all":
        return rows.transpose(1, 2, 0)
    if kind == "index":
        return rows + np.reshape(first, (size, 1, 1))
    moved = np.zeros_like(rows)
    for source, destination in pairs:
        moved[destination] = rows[source]
    return moved


def in_numpy(kind, x, depth, levels, groups, pairs):
    front = np.moveaxis(x, levels, range(depth - len(levels), depth))
    lines = front.reshape(-1, sum(map(len, groups)), *x.shape[depth:])
    results = {}
    for number, line in enumerate(lines):
        for group in groups:
            results |= zip(
                [(number, row) for row in group], within_group(kind, line[group], pairs, group)
            )
    stacked = np.stack([results[key] for key in sorted(results)])
    stacked = stacked.reshape(*front.shape[:depth], *stacked.shape[1:])
    return np.moveaxis(stacked, range(depth - len(levels), depth), levels)


def in_jax(kind, names, groups, pairs):
    options = {"axis_index_groups": groups} if len(groups) > 1 else {}
    return {
        "all_gather": lambda v: lax.all_gather(v, names, axis=1, **options),
        "all_to_all": lambda v: lax.all_to_all(v, names, 0, 1, **options),
        "ppermute": lambda v: lax.ppermute(v, names, pairs),
        "index": lambda v: v + lax.axis_index(names),
    }.get(kind, lambda v: getattr(lax, kind)(v, names, **options))


@pytest.mark.parametrize("seed", range(90))
def test_a_random_collective(seed):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    depth = rng.choice([1, 2, 2, 3])
    fits = rng.random() < 0.4
    sizes = rng.choice([[[8], [5]], [[2, 4], [3, 2]], [[2, 2, 2]]][depth - 1])
    sizes = sizes if fits else [rng.randint(1, 12 // depth) for _ in range(depth)]
    levels = rng.sample(range(depth), rng.randint(1, depth))
    levels = sorted(levels) if kind == "ppermute" else levels
    size = math.prod(sizes[level] for level in levels)
    order = rng.sample(range(size), size)
    pairs = list(enumerate(order))[: rng.randint(1, size)]
    members = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    if kind == "ppermute" or members == size:
        members, order = size, list(range(size))
    groups = [order[start : start + members] for start in range(0, size, members)]
    x = np.random.default_rng(seed).integers(-9, 9, (*sizes, members, 2)).astype(np.float32)

    f = in_jax(kind, tuple(f"axis{level}" for level in levels), groups, pairs)
    for level in range(depth - 1, 0, -1):
        f = pmap(f, f"axis{level}")
    in_axis, out_axis = rng.randint(-depth - 2, depth + 1), rng.randint(0, depth)
    extra = {} if fits else {"oversubscribe": True, "devices": jax.devices()[: rng.randint(1, 8)]}
    f = pmap(f, "axis0", in_axes=in_axis, out_axes=out_axis, **extra)

    wanted = in_numpy(kind, x, depth, levels, groups, pairs)
    assert_close(f(np.moveaxis(x, 0, in_axis)), np.moveaxis(wanted, 0, out_axis))
