import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

N = jax.local_device_count()


def copies(tree):
    devices = jax.local_devices()
    return jax.tree.map(lambda x: jax.device_put_sharded(len(devices) * [x], devices), tree)


def first(tree):
    return jax.tree.map(lambda x: x[0], tree)


def batch(seed):
    return np.random.default_rng(seed).normal(size=(4 * N, N)).astype("float32")


def gradient(w, x):
    return jax.grad(lambda w: jnp.mean((x @ w - 1) ** 2))(w)


def descend(w, x):
    return w - 0.1 * lax.pmean(gradient(w, x), "i")


def show(*values):
    print(*(np.round(np.asarray(value, "float64"), 4).tolist() for value in values))
