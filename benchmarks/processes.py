"""A fed-back call on several processes: pmap_compat, stock `jax.pmap`, and a global `shard_map`.

python -m benchmarks.processes
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from typing import Any

import jax
import numpy as np

import pmap_compat
from tests.processes import cluster

ROUNDS, CALLS = 15, 10
SIZES = [(2, 2, 10), (2, 2, 100), (4, 1, 100)]  # processes, devices each, leaves


def step(tree: dict[str, Any]) -> dict[str, Any]:
    """One small collective, so that the time is the call's and not the network's."""
    shift = jax.lax.pmean(tree["p0"], "devices")
    return jax.tree.map(lambda x: x + shift / 1024, tree)


def measure(leaves: int) -> None:
    rows = jax.local_device_count()
    tree = {f"p{i}": np.ones((rows, 16), np.float32) for i in range(leaves)}
    first = pmap_compat.sharding.FIRST_DIM
    specs = {"in_specs": first.spec, "out_specs": first.spec, "check_vma": False}
    functions = {
        "compat": pmap_compat.pmap(step, "devices"),
        "stock": jax.pmap(step, "devices"),
        "global": jax.jit(jax.shard_map(step, mesh=first.mesh, **specs)),
    }
    states = {"compat": tree, "stock": tree, "global": pmap_compat.to_global(tree)}
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUNDS + 1):
        for name, function in functions.items():
            state, start = states[name], time.perf_counter()
            for _ in range(CALLS):
                state = function(state)
            states[name] = jax.block_until_ready(state)
            seconds[name].append((time.perf_counter() - start) / CALLS)
    values = [np.asarray(state["p1"].addressable_data(0)) for state in states.values()]
    np.testing.assert_allclose(values, [values[0]] * len(values), rtol=1e-5)
    ours = seconds["compat"][1:]
    ratios = {
        name: statistics.median(a / b for a, b in zip(ours, seconds[name][1:]))
        for name in ("stock", "global")
    }
    print(
        f"\n{jax.process_count()} x {rows} devices, {leaves} leaves: "
        f"{statistics.median(ours) * 1e3:.2f} ms, {ratios['stock']:.2f} x stock, "
        f"{ratios['global']:.2f} x global"
    )


def main() -> None:
    for processes, devices, leaves in SIZES:
        done = cluster.launch(__spec__.name, str(leaves), processes=processes, devices=devices)
        if any(worker.status != 0 for worker in done):
            sys.exit(done[0].output)
        print(next(line for line in done[0].output.splitlines() if "x stock" in line), flush=True)


if __name__ == "__main__":
    if "CLUSTER" in os.environ:
        cluster.join()
        measure(int(sys.argv[1]))
    else:
        main()
