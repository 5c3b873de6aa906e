"""Random programs for two processes, which differ between the processes in harmless ways."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.differential.programs import collective


def quirk(rng):
    """Something that one process does with a value, and that leaves the value as it is."""
    return rng.choice(
        [
            lambda v: (jax.debug.callback(lambda _: None, v), v)[1],
            lambda v: (lax.psum(v, "i"), v)[1],  # dead code
            lambda v: jnp.cumsum(jnp.stack([v, v, v]), 0)[0],
            lambda v: lax.fori_loop(0, 2, lambda _, u: u[::-1], v),
            lambda v: jax.pure_callback(np.asarray, v, v),
            lambda v: v + jnp.asarray(np.zeros((400, 3), np.float32))[lax.axis_index("i")],
            jax.jit(lambda v: v * 1),
        ]
    )


def run(seed, with_quirks):
    """What this process observes. The reference runs without quirks."""
    rng, me = random.Random(f"cluster {seed}"), jax.process_index()
    size, count = jax.device_count(), rng.randint(2, 5)
    steps = [collective(rng, (size,), False) for _ in range(count)]
    if rng.random() < 0.5:  # Collectives of one kind and shape are the easiest to mix up.
        steps = [lambda v: lax.psum(v, "i")] * count
    sources = [rng.choice([0, 0, rng.randrange(i + 1)]) for i in range(count)]
    quirks = [
        (rng.randrange(count), rng.randrange(2), rng.randrange(2), quirk(rng))
        for _ in range(rng.randrange(4))
    ]
    is_weak, calls_alone = rng.random() < 0.3, rng.random() < 0.1

    def odd(v, place, side):
        for *where, function in quirks:
            v = function(v) if with_quirks and where == [place, side, me] else v
        return v

    def body(x, scale):
        values = [x]
        for i, (step, source) in enumerate(zip(steps, sources)):
            values.append(odd(step(odd(values[source] * (i + 2), i, 0)), i, 1))
        return values[1:], lax.psum([scale * 2, x[0], scale * 3], "i"), values[-1] + x

    x = np.float32([[rng.randint(0, 9) for _ in range(3)] for _ in range(size)])
    x = np.split(x, jax.process_count())[me]
    if with_quirks and calls_alone and me == 0:
        jax.pmap(lambda v: (lax.pmean(v, "i"), v)[1], "i")(x)
    f = jax.pmap(body, "i", in_axes=(0, None), out_axes=(0, 0, None))
    scale = 1.0 if with_quirks and is_weak and me == 1 else np.float32(1)
    first = f(x, scale)
    return [np.asarray(v) for v in jax.tree_util.tree_leaves((first, f(first[0][0], scale)))]
