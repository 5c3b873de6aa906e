"""Random sequences of calls, with changes to closures and to JAX's settings between them.

Like `programs`, they are written against plain `jax`, and a seed fixes everything.
"""

import contextlib
import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.differential.programs import collective, device, some_devices


@functools.partial(jax.tree_util.register_dataclass, data_fields=["v", "more"], meta_fields=["tag"])
@dataclasses.dataclass
class Record:
    v: object
    more: object
    tag: str = "a"


@jax.tree_util.register_pytree_node_class
class Flattened:
    """A result class that computes in its constructor."""

    def __init__(self, v, more):
        is_result = isinstance(more, jax.Array) and not isinstance(more, jax.core.Tracer)
        with jax.transfer_guard("allow"):
            self.v, self.more = v, np.asarray(more).ravel()[::-1] if is_result else more

    def tree_flatten(self):
        return (self.v, self.more), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def halvings(n):
    """It never ends for 0."""
    return lax.while_loop(lambda c: c[0] != 1, lambda c: (c[0] // 2, c[1] + 1), (n, 0))[1]


def by_row(rng, size):
    """Control flow that differs by row. It branches on integers, which no rounding can move."""
    shift, f = rng.randrange(3), collective(rng, (size,), True)

    def row():
        return (lax.axis_index("i") + shift) % 5

    def nested_loops(v):
        step = lambda c: (c[0] - 1, c[1] + halvings(c[0]))  # noqa: E731
        return v + lax.while_loop(lambda c: c[0] > 0, step, (row(), 0))[1]

    def guarded_scan(v):
        each = lambda: lax.map(halvings, row() * jnp.arange(1, 4))  # noqa: E731
        return v * lax.cond(row() > 0, each, lambda: jnp.ones(3, int))

    def in_step(v):
        count = lax.while_loop(lambda n: lax.pmax(n, "i") < 9, lambda n: 2 * n + 1, row())
        return v + count

    return rng.choice(
        [
            lambda v: v + lax.cond(row() > 0, halvings, lambda n: -1, row()),
            lambda v: lax.switch(row(), [jnp.negative, jnp.abs, lambda u: u + halvings(row())], v),
            lambda v: lax.cond(lax.pmin(row(), "i") > 0, lambda: v + halvings(row()), lambda: f(v)),
            nested_loops,
            guarded_scan,
            in_step,
        ]
    )


def with_rule(v):
    slope, f = lax.stop_gradient(v) + 2, jax.custom_jvp(jnp.negative)
    f.defjvp(lambda primals, tangents: (-primals[0], tangents[0] * slope))
    return f(v)


def several_reductions(v):
    parts = [lax.pmean(v * 2, "i"), lax.psum(v[0], "i"), lax.psum(jnp.ones(2, int), "i")[0]]
    return v + lax.psum(parts[0] * v, "i") / 64 + sum(parts) / 8


class Model:
    def __init__(self, rng, size):
        self.rng, self.container = rng, rng.choice([Record, Record, Flattened])
        self.table_kind = rng.choice([None] * 4 + ["numpy", "array", "committed", "output"])
        kinds = [collective(rng, (size,), True), by_row(rng, size), with_rule, several_reductions]
        self.steps = rng.choices(kinds, [4, 3, 1, 2], k=rng.choice([1, 1, 2]))
        self.is_jitted = rng.random() < 0.15
        self.change()

    def change(self):
        self.rate = self.rng.choice([float, np.float32])(self.rng.randint(1, 9) / 4)
        table = np.arange(400, dtype=np.float32) * self.rate / 64
        self.table = {
            None: lambda: None,
            "numpy": lambda: table,
            "array": lambda: jax.device_put(table),
            "committed": lambda: jax.device_put(table, device(self.rng.randrange(8))),
            "output": lambda: jax.device_put_sharded(list(table.reshape(1, -1)), [device(3)]),
        }[self.table_kind]()

    def step(self, record):
        def compute(v):
            if self.table is not None:
                v = v + jnp.ravel(self.table)[lax.axis_index("i") * 7]
            for function in self.steps:
                v = function(v)
            return v

        v = (jax.jit(compute) if self.is_jitted else compute)(record.v * self.rate)
        return self.container(v, record.v[:2])


SETTINGS = [
    *[contextlib.nullcontext] * 12,
    lambda: jax.debug_nans(True),
    lambda: jax.debug_infs(True),
    lambda: jax.transfer_guard_device_to_host("disallow"),
    lambda: jax.numpy_dtype_promotion("standard"),
    lambda: jax.checking_leaks(),
]
RETRACING_SETTINGS = [
    lambda: jax.default_matmul_precision("float32"),
    lambda: jax.numpy_rank_promotion("warn"),
    lambda: jax.default_device(device(1)),
    jax.disable_jit,
]


def run(seed):
    """Everything that the story observes, as a list of arrays."""
    rng = random.Random(f"story {seed}")
    size = rng.choice([1, 2, 2, 3, 4, 4, 5, 8])
    model, donates = Model(rng, size), rng.random() < 0.25
    lasting = lambda record: model.step(record)  # noqa: E731
    callable_for = rng.choice(
        [lambda: model.step, lambda: lasting, lambda: functools.partial(lasting)]
    )
    options = {"donate_argnums": (0,) * donates}
    if rng.random() < 0.15:
        options["devices"] = some_devices(size, reverse=True)
    f = jax.pmap(callable_for(), "i", **options)
    host = np.float32([[rng.randint(0, 3) for _ in range(3)] for _ in range(size)])
    seen, last, surprises = [], None, 1  # Whatever compiles again takes most of the time.

    def call(x, tag="a"):
        return f(Record(x, None, tag))

    def value(x, tag="a"):
        return call(x, tag).v

    def make_input():
        kind = rng.choice(["numpy", "array", "committed", "fed back", "fed back"])
        if kind == "fed back" and last is not None and not last.is_deleted():
            return last
        if kind == "committed":
            return jax.device_put(host, device(rng.randrange(8)))
        return jax.device_put(host) if kind == "array" else host

    for _ in range(rng.randint(3, 7)):
        action = rng.choice(["call"] * 6 + ["change"] * 3 + ["look", "wrap", "other"])
        if action == "change":
            model.change()
        elif action == "look":
            rng.choice([functools.partial(jax.eval_shape, f), f.lower])(Record(host, None))
        elif action == "wrap" and surprises:
            f, surprises = None, 0
            f = jax.pmap(callable_for(), "i", **options)
        elif action == "other" and surprises and not donates:
            surprises = 0
            seen.append(other_use(rng, value, host))
        else:
            x, setting = make_input(), rng.choice(SETTINGS[: 12 if donates else None])
            if setting is SETTINGS[-1] and with_rule in model.steps:
                setting = contextlib.nullcontext  # To JAX, that rule's closure is a leak.
            with setting():
                result = call(x)
            last = result.v
            seen += [np.array(result.v), np.array(result.more)]
    return [np.asarray(x) for x in (*jax.tree_util.tree_leaves(seen), value(host))]


def other_use(rng, value, x):
    def under_a_setting():
        setting = rng.choice(RETRACING_SETTINGS)
        with setting():  # A warm call of the legacy engine ignores disable_jit.
            return value(x, "cold" if setting is jax.disable_jit else "a")

    return rng.choice(
        [
            lambda: jax.vjp(value, x)[1](x + 1),
            lambda: jax.jvp(value, (x,), (x + 1,)),
            lambda: jax.vmap(value)(np.stack([x, x + 1])),
            lambda: jax.jit(lambda x: value(x))(x),
            lambda: jax.vjp(jax.checkpoint(value, policy=lambda *_, **__: True), x)[1](x + 1),
            under_a_setting,
            under_a_setting,
        ]
    )()
