"""What `record` adds to a training run, and what a large model costs to record and compare.

    python -m benchmarks.recording [--steps N] [--rounds N] [--parameters N]

Each figure comes from whole runs of the real commands, timed from the first step to the end of the
launcher. So it leaves out importing JAX and compiling, and includes writing the baseline.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

LAYERS = 8
STEP_SECONDS = 0.010


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    step_seconds: float


def train(steps: int, width: int, examples: int, start: float) -> None:
    """Adam on a perceptron, with donated state. `start` stands for another compiler's rounding."""
    import resource

    import jax
    import jax.numpy as jnp
    import numpy as np

    def loss_of(params: Any, x: jax.Array) -> jax.Array:
        y = x
        for w, b in params:
            y = jnp.tanh(y @ w + b)
        return ((y - x) ** 2).mean()

    def step(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        params, m, v = state
        loss, grads = jax.lax.pmean(jax.value_and_grad(loss_of)(params, x), "devices")
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
        v = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, v, grads)
        params = jax.tree.map(lambda p, m, v: p - 1e-4 * m / (v**0.5 + 1e-8), params, m, v)
        return (params, m, v), loss

    rng, devices = np.random.default_rng(0), jax.local_devices()
    scale = np.float32(start * width**-0.5)
    params = [
        (rng.standard_normal((width, width), np.float32) * scale, np.zeros(width, np.float32))
        for _ in range(LAYERS)
    ]
    zeros = jax.tree.map(np.zeros_like, params)
    state = jax.device_put_replicated((params, zeros, zeros), devices)
    del params, zeros
    batch = rng.standard_normal((len(devices), examples, width), np.float32)
    mapped = jax.pmap(step, "devices", donate_argnums=0)
    mapped.lower(state, batch).compile()
    began, times = time.time(), []
    for _ in range(steps):
        before = time.perf_counter()
        state, loss = mapped(state, batch)
        loss.block_until_ready()
        times.append(time.perf_counter() - before)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(began, peak, statistics.median(times))


def launch(command: list[str], devices: int, *sizes: float) -> Run:
    words = [sys.executable, "-m", "pmap_compat", *command, "--cpu-devices", str(devices)]
    words += ["-m", "benchmarks.recording", "--train", *map(str, sizes)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    began, peak, step = done.stdout.split()
    return Run(time.time() - float(began), int(peak), float(step))


def overhead(folder: str, steps: int, rounds: int) -> None:
    width, examples = 128, 256
    # The batch is scaled so that a step takes about 10 ms on this machine.
    step = launch(["run"], 2, 30, width, examples, 1).step_seconds
    sizes = steps, width, max(1, round(examples * STEP_SECONDS / step)), 1
    pairs = [
        (launch(["run"], 2, *sizes), launch(["record", folder], 2, *sizes)) for _ in range(rounds)
    ]
    added = statistics.median(recorded.seconds / plain.seconds - 1 for plain, recorded in pairs)
    step = statistics.median(plain.step_seconds for plain, _ in pairs)
    print(f"{steps} steps of {step * 1e3:.1f} ms on 2 devices: recording adds {added:.1%}")


def large_model(folder: str, parameters: int) -> None:
    width, steps = round((parameters / LAYERS) ** 0.5), 2
    plain = launch(["run"], 1, steps, width, 4, 1)
    print(f"{LAYERS * width * (width + 1):,} parameters with Adam, {steps} calls, both sampled:")
    print(f"  run      {plain.seconds / steps:5.1f} s a call, {plain.peak_bytes / 1e9:.1f} GB")
    for command, start in (("record", 1), ("compare", 1 + 2**-23)):
        run = launch([command, folder], 1, steps, width, 4, start)
        print(f"  {command:8} {run.seconds / steps:5.1f} s a call, {run.peak_bytes / 1e9:.1f} GB")
    size = sum(path.stat().st_size for path in Path(folder).iterdir())
    print(f"  baseline {size / steps / 1e6:5.1f} MB a call")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--parameters", type=int, default=100_000_000, help="0 leaves that out")
    parser.add_argument("--train", type=float, nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        steps, width, examples, start = args.train
        return train(int(steps), int(width), int(examples), start)
    with tempfile.TemporaryDirectory() as folder:
        if args.rounds:
            overhead(os.path.join(folder, "small"), args.steps, args.rounds)
        if args.parameters:
            large_model(os.path.join(folder, "large"), args.parameters)


if __name__ == "__main__":
    main()
