"""Linear regression on 2 processes of 2 devices, which this script starts on loopback."""

import os
import sys
from pathlib import Path

import jax
import numpy as np

from tests.processes import cluster


def train_step(weights, x, y):
    loss, grads = jax.value_and_grad(lambda w: ((x @ w - y) ** 2).mean())(weights)
    return weights - 0.1 * jax.lax.pmean(grads, "batch"), loss


def train():
    p_train_step = jax.pmap(train_step, "batch", donate_argnums=0)
    rng, devices = np.random.default_rng(jax.process_index()), jax.local_devices()
    weights = jax.device_put_replicated(np.zeros(3, np.float32), devices)
    for _ in range(6):
        x = rng.normal(size=(16, 3)).astype(np.float32)
        y = x @ np.float32([2, -3, 0.5])
        x, y = x.reshape(len(devices), -1, 3), y.reshape(len(devices), -1)
        weights, _ = p_train_step(weights, x, y)
    print("weights", np.asarray(weights[0]))


if __name__ == "__main__":
    if "CLUSTER" in os.environ:
        cluster.join()
        train()
    else:
        workers = cluster.launch(Path(__file__).stem, seconds=60)
        print(*(worker.output for worker in workers))
        sys.exit(any(worker.status != 0 for worker in workers))
