"""A trace freezes what the function closes over. It serves again only where it used to."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pmap_compat import pmap
from tests.support import Counted, assert_close, devices, identity, legacy_fails, on_mesh, ramp

X = ramp(4)


class Model:
    rate = 1.0

    def scale(self, x):
        return x * self.rate


def test_a_method_that_is_mapped_again_sees_the_objects_new_state():
    model, kept = Model(), []
    for model.rate in (1.0, 2.0, 3.0):
        kept.append(pmap(model.scale))
        assert_close(kept[-1](X), X * model.rate)


def test_equal_callables_are_traced_apart():
    @dataclasses.dataclass(frozen=True)
    class Times:
        factor: object

        def __call__(self, x):
            return x * self.factor

    maps = [pmap(Times(factor)) for factor in (3, 3.0)]
    assert [f(np.arange(4)).dtype for f in maps] == [np.int32, np.float32]


USES = {
    "call": lambda f: f(X),
    "grad": lambda f: jax.grad(lambda x: f(x).sum())(X) * X,
    "jvp": lambda f: jax.jvp(f, (X,), (X,))[1],
    "vmap": lambda f: jax.vmap(f)(X[None])[0],
    "jit": lambda f: jax.jit(lambda x: f(x))(X),
    "compile": lambda f: f.lower(X).compile()(X),
    "nest": lambda f: pmap(lambda x: f(x))(X[None])[0],
}


def test_each_kind_of_use_has_a_trace_of_its_own():
    model = Model()
    f = pmap(model.scale)
    jax.eval_shape(f, X)
    for model.rate, use in enumerate(reversed(USES.values()), 2):
        assert_close(use(f), X * model.rate)


@pytest.mark.parametrize("name", USES)
def test_only_what_runs_at_once_uses_its_trace_again(name):
    body = Counted(jnp.sin)
    f = pmap(body)
    USES[name](f), USES[name](f)
    assert body.traces == (2 if name in ("jit", "compile", "nest") else 1)


@pytest.mark.parametrize(
    "wrap", [jax.jit, pytest.param(identity, marks=legacy_fails("keeps the first call's tracer"))]
)
def test_a_gradient_reaches_an_attribute_after_a_plain_call(wrap):
    model = Model()
    f = pmap(model.scale)
    f(X)

    def loss(rate):
        model.rate = rate
        return (f(X) ** 2).sum()

    assert_close([wrap(jax.grad(loss))(rate) for rate in (1.0, 2.0)], [60, 120])


TABLES = {
    "committed": lambda table: jax.device_put(table, devices(5)[0]),
    "sharded": lambda table: on_mesh(table, (6, 7), "x"),
    "numpy": identity,
}


@pytest.mark.parametrize("inner", [identity, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("put", TABLES.values(), ids=TABLES)
def test_a_large_constant_may_be_anywhere_and_may_then_go(put, inner):
    table = put(ramp(3000))
    f = pmap(lambda i: inner(lambda i: jnp.take(table, i))(i))
    assert_close(f(np.arange(4)), X)
    table.fill(0) if isinstance(table, np.ndarray) else table.delete()
    assert_close([f(np.arange(4)), f(jnp.arange(4))], [X, X])


def test_a_closed_over_key_and_a_weak_constant_keep_their_types():
    key, weak = jax.device_put(jax.random.key(3), devices(5)[0]), jnp.full(400, 2.0)
    bits, same = pmap(lambda _: (jax.random.bits(key), weak))(X)
    assert bits.tolist() == [int(jax.random.bits(key))] * 4 and same.weak_type


def test_a_large_constant_is_held_once_on_each_device():
    table = jnp.arange(5003.0)
    f = pmap(lambda i: table[i])
    for index in [np.arange(4), jnp.arange(4)] * 2:
        f(index)
    arrays = [x for x in jax.live_arrays() if x.shape == table.shape]
    shards = [s for x in arrays for s in x.addressable_shards if s.device.id == 3]
    assert len({shard.data.unsafe_buffer_pointer() for shard in shards}) <= 1


@jax.tree_util.register_pytree_node_class
class Summarised:
    """It computes in its constructor, as result classes do."""

    def __init__(self, values, extra=None):
        is_result = isinstance(values, jax.Array) and not isinstance(values, jax.core.Tracer)
        self.values = values.reshape(-1).astype(np.int32) if is_result else values
        self.extra = extra

    def tree_flatten(self):
        return (self.values, self.extra), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.parametrize("extra", [lambda x: None, jax.random.key], ids=["plain", "with a key"])
@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_a_result_class_gets_the_same_arrays_on_every_call(extra, ahead_of_time):
    x = ramp(4, 2)
    f = pmap(lambda v: Summarised(lax.psum(v, "i"), extra(v[0].astype(int))), "i")
    f = f.lower(x).compile() if ahead_of_time else f
    assert [f(x).values.tolist() for _ in range(3)] == [[16, 20] * 4] * 3


def scaled_by_rule(kind, scale):
    """The identity, with a derivative of `scale`, which only the rule closes over."""
    f = getattr(jax, kind)(identity)
    if kind == "custom_jvp":
        f.defjvp(lambda primals, tangents: (primals[0], tangents[0] * scale))
    else:
        f.defvjp(lambda x: (x, scale * 1), lambda saved, cotangent: (cotangent * saved,))
    return f


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
@pytest.mark.parametrize("outer, batched", [(identity, False), (jax.jit, False), (identity, True)])
def test_a_custom_rule_may_close_over_a_row_and_over_an_outer_value(kind, outer, batched):
    def loss(x, factor):
        f = pmap(lambda x, row: scaled_by_rule(kind, row * factor)(x))
        f = (
            functools.partial(jax.vmap(f, (0, None)), x[None])
            if batched
            else functools.partial(f, x)
        )
        return f(X).sum()

    assert_close([outer(jax.grad(loss))(X, factor) for factor in (2.0, 3.0)], [2 * X, 3 * X])


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
@pytest.mark.parametrize("outer", [identity, jax.jit])
def test_a_rule_may_close_over_a_row_while_the_body_closes_over_the_parameters(kind, outer):
    def loss(w):
        return pmap(lambda x: scaled_by_rule(kind, x)(jax.jit(lambda: w * x)()) + w)(X).sum()

    assert_close(outer(jax.grad(loss))(2.0), (X * X).sum() + 4)


def test_a_backward_rule_may_close_over_an_argument_of_jit():
    def loss(x, limit):
        clipped = jax.custom_vjp(identity)
        clipped.defvjp(lambda x: (x, None), lambda _, t: (jnp.minimum(t, limit),))
        return (pmap(clipped)(x) * X).sum()

    assert_close(jax.jit(jax.grad(loss))(X, 2.5), np.minimum(X, 2.5))
