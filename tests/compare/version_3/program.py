"""The program behind `program.0.baseline`, a sample of format version 3.

Every release must open that file and agree with it, so never record it again. It was made on JAX
0.4.38 with `pmap-compat record v3 --cpu-devices 2 --max-calls 1 --max-elements 100 program.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np


def step(weights, batch):
    # The roll makes the result depend on every element of a stand-in, not only on its sample.
    return weights + 0.1 * jnp.roll(weights, 1) * jax.lax.pmean(batch.mean(), "devices")


def main(start=0.0):
    mapped = jax.pmap(step, "devices")
    train = jax.jit(lambda *args: mapped(*args))
    weights = np.tile(np.linspace(1, 2, 1030, dtype=np.float32) + np.float32(start), (2, 1))
    for _ in range(3):
        weights = train(weights, np.arange(6.0).reshape(2, 3) / 10)


if __name__ == "__main__":
    main()
