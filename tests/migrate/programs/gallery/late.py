"""Each of these does something from its fifth step on, which a short run does not show."""

import jax
import jax.numpy as jnp
from jax import lax
from tools import N, batch, copies, descend, gradient, show


def a_reader_in_an_object(steps):
    class Log:
        def __init__(self):
            self.entries = []

        def dump(self):
            show(self.entries[-1][0])

    log, w, step = Log(), copies(jnp.ones(N)), jax.pmap(descend, "i")
    entries = log.entries
    for i in range(steps):
        w = step(w, batch(i).reshape(N, -1, N))
        entries.append(w)
        if i == 4:
            log.dump()


def a_maker(steps):
    w, step = copies(jnp.ones(N)), jax.pmap(descend, "i")
    for i in range(steps):
        if i == 4:
            w = jnp.eye(N)
        w = step(w, batch(i).reshape(N, -1, N))
    show(w[0], w[1])


def a_collective_that_is_skipped(steps):
    def update(w, x, is_shared):
        change = gradient(w, x)
        if is_shared:
            change = lax.pmean(change, "i")
        return w - 0.1 * change

    w, step = copies(jnp.ones(N)), jax.pmap(update, "i", static_broadcasted_argnums=2)
    for i in range(steps):
        w = step(w, batch(i).reshape(N, -1, N), i < 4)
    show(w[1])


def rows_that_drift_apart(steps):
    def update(w, t, x):
        return jnp.where(t < 4, descend(w, x), w - gradient(w, x)), t + 1

    (w, t), step = copies((jnp.ones(N), jnp.zeros(()))), jax.pmap(update, "i")
    for i in range(steps):
        w, t = step(w, t, batch(i).reshape(N, -1, N))
    show(w[1], t[0])


def a_module_that_is_imported_late(steps):
    if steps > 4:
        import unloaded

        show(unloaded.totals())


def lines_that_ran_too_early(steps):
    step = jax.pmap(lambda x: [lax.pmean(x, "i")] * 3, "i")
    last, history, recent = jnp.zeros((N, N)), [], []
    for i in range(steps):
        if i % 4 == 0:
            show(last[0], sum(history))
        last, newest, other = step(batch(i)[:N])
        history.append(newest)
        recent.append(other)
    show(*[x[0] for x in recent[4:]])


STORIES = (
    lines_that_ran_too_early,
    a_reader_in_an_object,
    a_maker,
    a_collective_that_is_skipped,
    rows_that_drift_apart,
    a_module_that_is_imported_late,
)
