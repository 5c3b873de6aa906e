"""Derivatives of a map, under each of the ways that today's JAX has to take them."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pmap_compat import pmap
from tests.support import assert_close, identity, needs_our_engine, ramp

pytestmark = needs_our_engine
X = ramp(4, 3) / 10


@jax.custom_vjp
def scaled_backwards(x):
    return x


scaled_backwards.defvjp(lambda x: (x, lax.pmean(x, "i")), lambda mean, t: (mean * t,))


def through_a_ref(x):
    ref = jax.ref.new_ref(jnp.zeros(3))
    ref[...] = jnp.sin(x)
    ref[0] += lax.psum(x[1] ** 2, "i")
    return ref[...]


BODIES = {
    "custom_vjp": lambda x: jnp.sin(scaled_backwards(x)),
    "custom_jvp": lambda x: jax.nn.softplus(lax.psum(x, "i") * x),
    "checkpoint": jax.checkpoint(lambda x: jnp.sin(lax.pmean(x, "i") * x)),
    "scan": lambda x: lax.scan(lambda c, _: (jnp.sin(lax.pmean(c, "i") + x), None), x, None, 2)[0],
    "ref": through_a_ref,
}
SETTINGS = {
    "default": {},
    "high-level rules": {"jax_custom_vjp3": True, "jax_custom_jvp3": True, "jax_remat3": True},
    "checks": {"jax_enable_checks": True},
}


@contextlib.contextmanager
def configured(settings):
    before = {name: jax.config.values[name] for name in settings if name in jax.config.values}
    try:
        for name in before:
            jax.config.update(name, settings[name])
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
@pytest.mark.parametrize("wrap", [identity, jax.jit])
def test_the_gradient_is_that_of_vmap(wrap, body, settings):
    def gradient(f):
        return jax.grad(lambda x: (f(x) * X).sum())(X)

    wanted = gradient(jax.vmap(body, axis_name="i"))
    with configured(settings):
        assert_close(gradient(wrap(pmap(lambda x: body(x), "i"))), wanted)


def test_forward_mode_is_one_map_that_stores_nothing():
    f = pmap(lambda x: lax.fori_loop(0, 1000, lambda _, v: jnp.sin(v), x))
    jaxpr = jax.make_jaxpr(lambda x: jax.jvp(f, (x,), (x,)))(X)
    assert [len(e.outvars) for e in jaxpr.eqns] == [2] and "1000,3" not in str(jaxpr)


def test_forward_mode_takes_a_rule_that_is_not_linear():
    f = jax.custom_jvp(identity)
    f.defjvp(lambda primals, tangents: (primals[0], tangents[0] ** 2))
    assert_close(jax.jvp(pmap(f), (X,), (X,))[1], X**2)


policies = jax.checkpoint_policies
POLICIES = {
    "nothing": (policies.nothing_saveable, 3),
    "dots": (policies.dots_saveable, 2),
    "named": (policies.save_only_these_names("hidden"), 2),
}


@pytest.mark.parametrize("out_axes", [0, None])
@pytest.mark.parametrize("policy, products", POLICIES.values(), ids=POLICIES)
def test_a_checkpoint_policy_reaches_into_the_map(policy, products, out_axes):
    w = ramp(3, 3) / 9

    def body(x):
        hidden = checkpoint_name(x @ w, "hidden")
        return lax.pmean(jnp.tanh(hidden) @ w, "i"), hidden

    f = pmap(body, "i", out_axes=out_axes)
    y, pull = jax.vjp(jax.checkpoint(f, policy=policy), X)
    assert str(jax.make_jaxpr(pull)(y)).count("dot_general") == products
    assert_close(pull(y), jax.vjp(f, X)[1](y))


def test_the_parts_of_a_nest_keep_its_devices():
    def body(x):
        return x * pmap(jnp.sin)(jnp.ones(2)).sum()

    f = pmap(body, devices=jax.devices())
    assert_close(jax.grad(lambda x: f(x).sum())(X), np.full_like(X, 2 * np.sin(1)))
