"""Linear regression, on one process or as one of a cluster that the test starts on loopback."""

import os

import jax
import numpy as np

from tests.processes import cluster


def train_step(weights, x, y):
    loss, grads = jax.value_and_grad(lambda w: ((x @ w - y) ** 2).mean())(weights)
    return weights - 0.1 * jax.lax.pmean(grads, "batch"), loss


def train():
    p_train_step = jax.pmap(train_step, "batch", donate_argnums=0)
    rng, devices = np.random.default_rng(jax.process_index()), jax.local_devices()
    start = np.full(3, jax.process_index(), np.float32)  # equal only within each process
    weights = jax.device_put_replicated(start, devices)
    keys = jax.random.split(jax.random.key(jax.process_index()), len(devices))
    for _ in range(6):
        x = rng.normal(size=(16, 3)).astype(np.float32)
        y = x @ np.float32([2, -3, 0.5])
        x, y = x.reshape(len(devices), -1, 3), y.reshape(len(devices), -1)
        weights, loss = p_train_step(weights, x, y)
    print("weights", *np.asarray(weights[0]), "losses", *np.asarray(loss))
    if jax.process_index() == 0:  # A map without an axis name needs no other process.
        draw = jax.pmap(lambda w, key, s: w * s + jax.random.normal(key), in_axes=(0, 0, None))
        print("draws", *np.ravel(draw(weights, keys, 2.0)))


if __name__ == "__main__":
    if "CLUSTER" in os.environ:
        cluster.join()
    train()
