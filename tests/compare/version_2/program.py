"""The program behind `program.0.baseline`, a sample of format version 2.

Every release must open that file and agree with it, so never record it again. It was made on JAX
0.7.2 with `pmap-compat record v2 --cpu-devices 2 --max-calls 2 --max-elements 100 program.py`.

`negation.pickle` holds a map of `operator.neg` inside the wrapper that the same release put around
JAX's own pmap while it recorded. The map is ours, since JAX's own loads on one version only.
"""

import dataclasses
import functools

import jax
import numpy as np


@functools.partial(jax.tree_util.register_dataclass, data_fields=["value"], meta_fields=["unit"])
@dataclasses.dataclass
class Length:
    value: object
    unit: str


def step(replicated, batch):
    return replicated / 2, Length(jax.lax.psum(batch, "devices"), "m")


def hidden(x):
    return -x


def main():
    state = np.tile(np.arange(300, dtype=np.float32), (2, 1))
    for _ in range(9):
        state, _ = jax.pmap(step, "devices")(state, np.arange(6.0).reshape(2, 3))
    jax.grad(lambda x: jax.pmap(hidden)(x).sum())(np.ones(2, np.float32))


if __name__ == "__main__":
    main()
