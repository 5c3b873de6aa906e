import jax
import jax.numpy as jnp
import pytest
from jax import lax

from pmap_compat import pmap
from tests.support import (
    Counted,
    assert_close,
    device_ids,
    devices,
    identity,
    legacy_fails,
    needs_real_devices,
    ramp,
)

X = ramp(2, 4) / 4


def total(x, name="j"):
    return x * lax.psum(x, name)


# Each is a body of the outer map, written for an inner map that is pmap or vmap.
BODIES = {
    "direct": lambda inner: inner(total, axis_name="j"),
    "both axes": lambda inner: inner(lambda v: total(v, ("i", "j")), axis_name="j"),
    "index": lambda inner: inner(lambda v: lax.axis_index(("j", "i")), axis_name="j"),
    "unnamed": lambda inner: inner(jnp.sin),
    "shadowing": lambda inner: (
        lambda x: total(inner(lambda v: total(v, "i"), axis_name="i")(x), "i")
    ),
    "closure": lambda inner: lambda x: inner(lambda v: v * x.sum() + lax.axis_index("i"))(x),
    "siblings": lambda inner: (
        lambda x: inner(jnp.sin)(x).sum() + inner(total, axis_name="j")(x[:2])
    ),
    "unmapped": lambda inner: lambda x: inner(jnp.add, in_axes=(0, None))(x, x),
    "in a scan": lambda inner: lambda x: lax.map(inner(total, axis_name="j"), jnp.stack([x, -x])),
    "in a vmap": lambda inner: lambda x: jax.vmap(inner(total, axis_name="j"))(jnp.stack([x, -x])),
    "in a cond": lambda inner: lambda x: lax.cond(x[0] > 1, inner(total, axis_name="j"), abs, x),
    "grad between": lambda inner: jax.grad(lambda x: inner(total, axis_name="j")(x)[1]),
    "grad of a closure": lambda inner: (
        lambda x: jax.grad(lambda w: inner(lambda v: v * w)(x).sum())(1.0)
    ),
    "second order": lambda inner: jax.hessian(
        lambda x: (inner(total, axis_name="j")(x) ** 2).sum()
    ),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_nested_pmaps_equal_nested_vmaps(body):
    assert_close(pmap(body(pmap), "i")(X), jax.vmap(body(jax.vmap), axis_name="i")(X))


@pytest.mark.parametrize("name", ["direct", "both axes", "closure", "siblings"])
def test_so_do_their_gradients_from_outside(name):
    def gradient(map_):
        return jax.grad(lambda x: jnp.sin(map_(BODIES[name](map_), axis_name="i")(x))[0].sum())(X)

    assert_close(gradient(pmap), gradient(jax.vmap))


@legacy_fails("needs each inner size to divide the largest")
def test_siblings_may_have_sizes_that_do_not_divide_each_other():
    f = pmap(lambda x: pmap(total, "j")(x).sum() + pmap(total, "j")(x[:2]))
    x = ramp(2, 3)
    assert_close(f(x), x.sum(1, keepdims=True) ** 2 + x[:, :2] * x[:, :2].sum(1, keepdims=True))


def test_three_levels():
    x = ramp(2, 2, 2)
    f = pmap(pmap(pmap(lambda v: lax.psum(v, ("a", "c")) - lax.pmax(v, "b"), "c"), "b"), "a")
    assert_close(f(x), x.sum((0, 2), keepdims=True) - x.max(1, keepdims=True))


def test_a_gather_over_both_axes_follows_the_order_of_the_names():
    f = pmap(pmap(lambda v: lax.all_gather(v, ("j", "i")), "j"), "i")
    assert_close(f(X)[1, 2], X.T.ravel())


@needs_real_devices
def test_each_outer_row_lives_on_a_run_of_devices():
    got = pmap(pmap(identity), devices=devices(7, 6, 5, 4))(ramp(2, 2))
    assert device_ids(got) == [7, 6, 5, 4]
    assert [shard.data.tolist() for shard in got.addressable_shards] == [[[1, 2]]] * 2 + [
        [[3, 4]]
    ] * 2


def test_inner_rows_run_on_devices_of_their_own():
    seen = []
    pmap(pmap(lambda v: jax.debug.callback(lambda v: seen.append(float(v)), v)))(ramp(2, 3))
    jax.effects_barrier()
    assert sorted(seen) == [1, 2, 3, 4, 5, 6]


@legacy_fails("cannot lower typed keys in a nest")
def test_keys_pass_through_an_inner_map():
    keys = jax.random.split(jax.random.key(0), (2, 2))
    got = pmap(pmap(jax.random.split))(keys)
    assert_close(*map(jax.random.key_data, (got, jax.vmap(jax.vmap(jax.random.split))(keys))))


def test_each_level_is_traced_once():
    inner = Counted()
    outer = Counted(pmap(inner))
    f = pmap(outer)
    f(f(X))
    assert (outer.traces, inner.traces) == (1, 1)
