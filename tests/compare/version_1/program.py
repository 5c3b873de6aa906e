"""The program behind `program.0.baseline`, a sample of format version 1.

Every release must open that file and agree with it, so never record it again. It was made on JAX
0.7.2 with `pmap-compat record v1 --cpu-devices 2 --max-calls 2 --max-elements 100 program.py`.
"""

import collections
import threading

import jax
import jax.numpy as jnp
import numpy as np

State = collections.namedtuple("State", "weights steps")


def step(state, key, mode, *, batch):
    weights = state.weights + jax.lax.psum(batch, "devices").astype(jnp.bfloat16)
    odd_ones = {"key": key, "nothing": None, "special": jnp.array([np.nan, np.inf, -np.inf])}
    return State(weights, state.steps + 1), odd_ones


def widen(x):
    return jnp.where(x == 700, np.inf, x / 4), x.astype(jnp.int32), x * 1j


def main():
    mapped = jax.pmap(step, "devices", static_broadcasted_argnums=2)
    state = State(np.ones((2, 3), jnp.bfloat16), np.zeros(2, np.int32))
    keys = jax.random.wrap_key_data(np.arange(4, dtype=np.uint32).reshape(2, 2))
    for _ in range(3):
        state, _ = mapped(state, keys, "train", batch=np.arange(6.0).reshape(2, 3))

    large = np.arange(1200, dtype=np.float32).reshape(2, 600)
    worker = threading.Thread(target=jax.pmap(widen), args=(large,))
    worker.start()
    worker.join()


if __name__ == "__main__":
    main()
