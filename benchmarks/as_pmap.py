"""What `as_pmap` adds to a training step that has moved to `jit`.

    python -m benchmarks.as_pmap [--devices N] [--rounds N]

The two contenders take turns in one process, and each figure is the median over the rounds.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pmap_compat

# A name, the widths of a perceptron's layers, and the examples on each device.
MODELS = [
    ("tiny, 4 arrays", (2, 32, 3), 30),
    ("small, 8 arrays", (256, 256, 256, 256, 10), 32),
    ("deep, 50 arrays", (128,) * 25 + (10,), 32),
    ("wide, 6 arrays", (784, 1024, 1024, 10), 64),
]
SECONDS_PER_TURN = 0.2


def loss_of(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    for w, b in params:
        x = jnp.tanh(x @ w + b)
    return ((x - y) ** 2).mean()


def train_step(params: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
    loss, grads = jax.value_and_grad(loss_of)(params, x, y)
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads), loss


def timer(step: Callable[..., Any], params: Any, batch: Any) -> Callable[[], float]:
    """Seconds per step of a loop that waits for each loss, as one that logs it does."""

    def turn() -> float:
        nonlocal params
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < SECONDS_PER_TURN:
            params, loss = step(params, *batch)
            loss.block_until_ready()
            steps += 1
        return elapsed / steps

    turn()  # compiles
    return turn


def measure(widths: tuple[int, ...], examples: int, rounds: int) -> tuple[float, float]:
    """The seconds of a plain step, and the ratio of one through `as_pmap` to it."""
    rng, sharding = np.random.default_rng(0), pmap_compat.sharding
    params = [
        (rng.normal(0, m**-0.5, (m, n)).astype(np.float32), np.zeros(n, np.float32))
        for m, n in itertools.pairwise(widths)
    ]
    size = examples * jax.device_count()
    batch = [rng.normal(size=(size, n)).astype(np.float32) for n in (widths[0], widths[-1])]
    step = jax.jit(train_step, out_shardings=sharding.REPLICATED, donate_argnums=0)
    roles = {"in_roles": ("replicated", "batch", "batch"), "out_roles": "replicated"}
    adapted = timer(
        pmap_compat.as_pmap(step, **roles), pmap_compat.replicate(params), pmap_compat.shard(batch)
    )
    plain = timer(
        step, jax.device_put(params, sharding.REPLICATED), jax.device_put(batch, sharding.FIRST_DIM)
    )
    pairs = [(plain(), adapted()) for _ in range(rounds)]
    return statistics.median(a for a, _ in pairs), statistics.median(b / a for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=8, help="if they are CPU devices")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)
    print(f"JAX {jax.__version__}, {jax.device_count()} {jax.default_backend()} devices\n")
    print("| Model | `jit`, ms a step | Through `as_pmap` |\n| --- | --- | --- |")
    for name, widths, examples in MODELS:
        seconds, ratio = measure(widths, examples, args.rounds)
        print(f"| {name} | {seconds * 1e3:.2f} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
