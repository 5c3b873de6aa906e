"""Reductions over a map's axis give a strong type."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pmap_compat import pmap
from tests.support import legacy_fails

HALVES = np.ones(2, np.float16)


def total(x):
    return lax.psum(x, "i")


def scaled(reduce, rows=HALVES, scale=2.0**15):
    return pmap(lambda x, s: x * reduce(s), "i", in_axes=(0, None))(rows, scale)


def under_vmap(function, x):
    return jax.vmap(function, axis_name="i")(jnp.full(2, x))


REDUCTIONS = {
    "psum": total,
    "pmean": lambda s: lax.pmean(s * 2, "i"),
    "pmax of a constant": lambda _: lax.pmax(2.0**16, "i"),
    "pmin": lambda s: lax.pmin(s * 2, "i"),
    "no scalar argument": lambda _: total(jnp.where(lax.axis_index("i") < 2, 2.0**15, 0.0)),
    "in a jit": jax.jit(total),
    "in a checkpoint": jax.checkpoint(total),
    "in a loop": lambda s: lax.scan(lambda c, _: (total(c), None), s, length=1)[0],
    "a derivative": lambda s: jax.jvp(total, (s,), (s,))[1],
    "over a vmap": lambda s: under_vmap(total, s)[0],
    "over an inner map": lambda s: pmap(lambda _: lax.psum(s, "j"), "j")(HALVES)[0],
}


@pytest.mark.parametrize("reduce", REDUCTIONS.values(), ids=REDUCTIONS)
def test_half_precision_does_not_overflow(reduce):
    y = scaled(reduce)
    assert (y.dtype, y.tolist()) == (np.float32, [2**16] * 2)


def test_small_integers_do_not_wrap():
    assert scaled(total, np.ones(2, np.int8), 100).tolist() == [200, 200]


def test_under_transformations():
    assert jax.vmap(lambda x: scaled(total, x))(HALVES[None]).dtype == np.float32
    assert jax.grad(lambda s: scaled(total, scale=s).sum())(1.0) == 4


@legacy_fails("takes the scalar for a constant when jit is off")
def test_without_jit():
    with jax.disable_jit():
        assert scaled(total).tolist() == [2**16] * 2


def test_a_sum_of_a_constant_and_what_only_moves_stay_weak():
    assert scaled(lambda _: total(1.0)).dtype == np.float16
    assert scaled(lambda s: lax.all_gather(s, "i")[0]).dtype == np.float16


def test_a_jitted_helper_is_typed_for_its_caller_whoever_came_first():
    def helper():
        return jax.jit(lambda s: np.float16(1) * total(s))

    first, second = helper(), helper()
    alone = under_vmap(first, 1.0).dtype
    assert scaled(first).dtype == scaled(second).dtype == np.float32
    assert under_vmap(second, 1.0).dtype == alone


def test_jax_is_unchanged_for_other_threads_and_afterwards():
    def outside():
        seen.append(jax.make_jaxpr(lambda s: total(s), axis_env=[("i", 2)])(1.0).out_avals)

    def body(s):
        thread = threading.Thread(target=outside)
        thread.start()
        thread.join()
        return total(s)

    seen, attributes = [], dict(vars(lax.psum_p))
    outside()
    scaled(body)
    assert seen[0] == seen[1] and vars(lax.psum_p) == attributes
