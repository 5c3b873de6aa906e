"""A training run from a machine with 8 accelerators, whose numbers depend on that number.

Each device has its own dropout key and its own batch statistics. On one device, run it with:

    pmap-compat run --virtual-devices 8 examples/eight_devices.py
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def loss_of(params, key, x, y):
    hidden = x @ params["hidden"]
    hidden = jax.nn.relu((hidden - hidden.mean(0)) / (hidden.std(0) + 1e-3))
    hidden *= jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9
    return jnp.mean((hidden @ params["out"] - y) ** 2)


@functools.partial(jax.pmap, axis_name="devices")
def train_step(params, key, x, y):
    key, dropout_key = jax.random.split(key)
    loss, grads = jax.lax.pmean(jax.value_and_grad(loss_of)(params, dropout_key, x, y), "devices")
    return jax.tree.map(lambda p, g: p - 0.02 * g, params, grads), key, loss


count, rng = jax.local_device_count(), np.random.default_rng(0)
params = {"hidden": rng.normal(size=(4, 32)), "out": rng.normal(size=32) / 8}
params = jax.device_put_replicated(params, jax.local_devices())
keys = jax.random.split(jax.random.key(0), count)
for _ in range(100):
    x = rng.normal(size=(64, 4)).reshape(count, -1, 4)
    params, keys, loss = train_step(params, keys, x, np.sin(x).sum(-1))
print(f"devices: {count}  loss: {loss[0]:.4f}")
