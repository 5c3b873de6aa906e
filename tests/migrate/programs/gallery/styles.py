"""Here every line runs. Sizes equal the number of devices, so a wrong axis raises no error."""

import functools
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, pmap
from tools import N, batch, copies, descend, first, gradient, show


class Trainer:
    def __init__(self):
        self.verbose = False
        self.weights = copies(jnp.ones(N))
        self.update = pmap(self._update, axis_name="i", donate_argnums=0)

    def _update(self, w, x, rate):
        return w - rate * lax.pmean(gradient(w, x), "i")

    def note(self, text):
        print(text)

    def fit(self, steps):
        for i in range(steps):
            rate = np.full(N, 0.1 / (i + 1), "float32")
            self.weights = self.update(self.weights, batch(i).reshape(N, -1, N), rate)
            if i == 0:
                self.early = first(self.weights)
            if self.verbose:
                self.note("a step")


def a_class_and_a_shared_helper(steps):
    trainer = Trainer()
    trainer.fit(steps)
    show(trainer.early, first(trainer.weights), first(np.eye(N)), copies(np.ones(2)).sum())


class State(NamedTuple):
    weights: jax.Array
    seen: jax.Array


def state_that_is_partly_rows(steps):
    @jax.pmap
    def halve(x):
        return x / 2

    @functools.partial(jax.pmap, axis_name="i", static_broadcasted_argnums=(2,))
    def step(state, xs, scale):
        def one(state, x):
            return State(descend(state.weights, scale * x), state.seen + x.sum()), None

        return lax.scan(one, state, xs)[0]

    state = jax.device_put_replicated(State(np.ones(N, "f"), np.float32(0)), jax.local_devices())
    for i in range(steps):
        state = step(state, halve(batch(i).reshape(N, 2, 2, N)), 2)
    print(jax.tree.map(lambda x: round(float(x[0].sum()), 4), state))
    show(state.seen.sum(), state.weights[0, 1:])
    with open("state.pkl", "wb") as file:
        pickle.dump(tuple(jax.tree.map(lambda x: np.asarray(x[0]), state)), file)


def a_factory_under_jit_with_an_average_on_the_host(steps):
    def make():
        return jax.jit(jax.pmap(descend, "i"))

    step, w = make(), jnp.broadcast_to(jnp.ones(N), (N, N))
    average = jax.tree.map(jnp.zeros_like, w)
    for i in range(steps):
        w = step(w, np.stack(np.split(batch(i), N)))
        average = jax.tree.map(lambda a, b: 0.5 * a + 0.5 * b, average, w)
    show(average[0], w.sum(), w.mean())


def other_axes_and_a_nest(steps):
    x = batch(steps)[:N]
    shifted = jax.pmap(lambda x, s: x + s, in_axes=(1, None), out_axes=1)(x, 2.0)
    total = jax.pmap(jax.pmap(lambda x: lax.psum(x, "a") * lax.pmax(x, "b"), "b"), "a")
    slope = jax.grad(lambda x: jax.pmap(lambda x: lax.psum(x * x, "i"), "i")(x).sum())
    show(shifted, total(x[:2, :2]), slope(x[0]), jax.pmap(jnp.negative)(x[:2]))


STORIES = (
    a_class_and_a_shared_helper,
    state_that_is_partly_rows,
    a_factory_under_jit_with_an_average_on_the_host,
    other_axes_and_a_nest,
)
