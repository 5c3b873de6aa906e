"""A fed-back call on several processes: pmap_compat, stock `jax.pmap`, and a global `shard_map`.

python -m benchmarks.processes

"relabelled" is the global call, followed by the runtime's own call that makes each result a local
array. Where pending collectives can deadlock the runtime, it also waits for its result. Whatever
returns local arrays safely takes at least that long.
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
from pmap_compat._jax import buffers, pacing
from tests.processes import cluster

ROUNDS, CALLS = 75, 10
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
    on_global = jax.jit(jax.shard_map(step, mesh=first.mesh, **specs))
    ours, whole = pmap_compat.pmap(step, "devices"), pmap_compat.to_global(tree)
    model = ours(tree)["p0"]
    to_local = buffers.relabeller(model.aval, model.sharding)
    waits = pacing.pending_collectives_can_deadlock(jax.local_devices())

    def relabelled(state: Any) -> Any:
        state = on_global(state)
        local = list(map(to_local, state.values()))
        if waits:
            pacing.wait_for_launch(local)
        return state

    functions = {
        "compat": ours,
        "stock": jax.pmap(step, "devices"),
        "global": on_global,
        "relabelled": relabelled,
    }
    states = {"compat": tree, "stock": tree, "global": whole, "relabelled": whole}
    names = list(functions)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(ROUNDS + 1):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            state, start = states[name], time.perf_counter()
            for _ in range(CALLS):
                state = functions[name](state)
            states[name] = jax.block_until_ready(state)
            if number:  # The first round compiles.
                seconds[name].append((time.perf_counter() - start) / CALLS)
    values = [np.asarray(state["p1"].addressable_data(0)) for state in states.values()]
    np.testing.assert_allclose(values, [values[0]] * len(values), rtol=1e-5)

    def ratio(name: str, reference: str) -> float:
        return statistics.median(a / b for a, b in zip(seconds[name], seconds[reference]))

    print(
        f"\n{jax.process_count()} x {rows} devices, {leaves} leaves: "
        f"{statistics.median(seconds['compat']) * 1e3:.2f} ms, "
        f"{ratio('compat', 'stock'):.2f} x stock, {ratio('compat', 'global'):.2f} x global; "
        f"relabelled {ratio('relabelled', 'global'):.2f} x global"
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
