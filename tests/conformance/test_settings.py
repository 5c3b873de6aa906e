"""Calls under JAX's debugging settings and guards."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pmap_compat
from pmap_compat import pmap
from tests.support import (
    assert_close,
    devices,
    identity,
    legacy_fails,
    needs_our_engine,
    plus_total,
    ramp,
)

X = ramp(4)


def test_under_disable_jit_the_body_sees_values():
    seen = []

    def body(x):
        seen.append(str(lax.psum(x, "i") + 990))
        return jax.grad(lambda v: jax.nn.relu(v) * v)(x) + lax.axis_index("i")

    with jax.disable_jit():
        assert_close(pmap(body, "i")(X), 2 * X + np.arange(4))
    assert "1000" in seen[0]


def test_under_disable_jit_an_inner_map_sees_values():
    seen = []

    def inner(x):
        seen.append(str(total := lax.psum(x, ("i", "j"))))
        return x + total

    with jax.disable_jit():
        assert_close(pmap(pmap(inner, "j"), "i")(ramp(2, 4)), ramp(2, 4) + 36)
    assert "36" in seen[0]


def counted_in_a_ref(x):
    ref = jax.ref.new_ref(jnp.zeros(3))
    lax.fori_loop(0, 3, lambda i, _: ref.__setitem__(i, lax.psum(x * i, "i")), None)
    return ref[...]


BODIES = {
    "while": lambda x: lax.while_loop(lambda v: v < 9, lambda v: v * 2, x),
    "cond": lambda x: lax.cond(x > 2, lambda: x, lambda: -x),
    "scan": lambda x: lax.scan(lambda c, w: (plus_total(c) * w, c), x, jnp.arange(2.0)),
    "random": lambda x: jax.random.normal(jax.random.key(x.astype(int))),
    "constant": lambda x: {"a": 1.0, "b": jnp.ones(2)},
    "ref": counted_in_a_ref,
}


@needs_our_engine
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_disable_jit_changes_no_answer(body):
    f = pmap(body, "i", donate_argnums=0, devices=devices(3, 2, 1, 0))
    with jax.disable_jit():
        eager = f(X)
    assert_close(eager, f(X))
    assert jax.tree.map(lambda x: x.sharding, eager) == jax.tree.map(lambda x: x.sharding, f(X))


@needs_our_engine
def test_a_loop_may_write_a_collective_to_a_ref():
    assert_close(pmap(counted_in_a_ref, "i")(X), np.tile([0, 10, 20], (4, 1)))


def test_rows_can_be_read_under_disable_jit(installed):
    y = jax.pmap(identity)(ramp(4, 2))
    with jax.disable_jit():
        assert_close(
            [y[0], y[-1], *y[1:2], pmap_compat.unreplicate(y)], list(ramp(4, 2)[[0, 3, 1, 0]])
        )


@pytest.mark.parametrize("setting, x", [(jax.debug_nans, -X), (jax.debug_infs, 0 * X)])
def test_invalid_values_are_found_in_first_and_later_calls(setting, x):
    f = pmap(jnp.log)
    for _ in range(2):
        with setting(True), pytest.raises(FloatingPointError):
            f(x)
        f(x)


@pytest.mark.parametrize(
    "anew", [True, pytest.param(False, marks=legacy_fails("lets a cached call donate"))]
)
def test_debug_nans_keeps_a_donated_argument(anew):
    f, deleted = pmap(jnp.negative, donate_argnums=0), []
    for checking in (False, False, True, True, False):
        x = pmap(identity)(X)
        with jax.debug_nans(checking):
            (pmap(jnp.negative, donate_argnums=0) if anew else f)(x)
        deleted.append(x.is_deleted())
    assert deleted == [True, True, False, False, True]


def test_placing_is_an_explicit_transfer():
    rows = list(ramp(4, 2))
    with jax.transfer_guard("disallow"):
        pmap_compat.replicate({"w": rows[0], "step": 0})
        pmap_compat.device_put_sharded(rows, devices(0, 1, 2, 3))
        pmap_compat.unreplicate(pmap_compat.shard(ramp(16)))
    with jax.transfer_guard("disallow_explicit"), pytest.raises(RuntimeError, match="Disallowed"):
        pmap_compat.replicate(rows[0])


def test_a_call_moves_its_inputs_implicitly():
    f = pmap(jnp.sin)
    placed = f(X)
    with jax.transfer_guard("disallow"):
        f(placed)
        with pytest.raises(RuntimeError, match="Disallowed host-to-device"):
            pmap(jnp.cos)(X)


@pytest.mark.parametrize(
    "out_axes", [0, pytest.param(None, marks=legacy_fails("cannot differentiate out_axes=None"))]
)
def test_our_own_operands_trip_no_guard(out_axes):
    table, x = jnp.ones(1000), pmap(identity)(X)
    f = pmap(lambda v: jnp.sin(v) * table[:1], out_axes=out_axes)
    with jax.transfer_guard_host_to_device("disallow"):
        y, pull = jax.vjp(f, x)
        assert pull(y)[0].shape == (4,)


def test_an_array_from_before_x64_was_switched_off_keeps_its_type():
    jax.config.update("jax_enable_x64", True)
    try:
        wide = jnp.arange(4.0)
    finally:
        jax.config.update("jax_enable_x64", False)
    f = pmap(lambda x: (x, x + 1))
    for _ in range(2):
        assert [y.dtype for y in f(wide)] == [np.float64, np.float32]
        assert_close(f(wide), (X - 1, X))


def test_a_reduction_of_a_python_scalar_has_a_strong_type(installed):
    f = jax.pmap(
        lambda x, s: [x * op(s, "i") for op in (lax.pmean, lax.pmax)], "i", in_axes=(0, None)
    )
    assert [y.dtype for y in f(jnp.ones(2, jnp.bfloat16), 0.1)] == [np.float32] * 2


def test_a_copy_of_an_unmapped_result_is_on_one_device(installed):
    y = jax.pmap(identity, out_axes=None)(X)
    assert [len(duplicate(y).devices()) for duplicate in (jnp.copy, copy.deepcopy)] == [1, 1]


def test_the_types_of_a_lowered_function_are_plain():
    lowered = pmap(jnp.sin).lower(X)
    for stage in (lowered, lowered.compile()):
        assert jax.tree.leaves(stage.in_avals) == [jax.core.ShapedArray((4,), np.float32)]


@pytest.mark.parametrize("make", [np.asarray, jnp.asarray, pmap(identity)])
def test_int4_passes_through(make):
    x = ramp(4, 3, dtype=np.int8) % 7
    y = pmap(lambda v: v)(make(x.astype(jnp.int4)))
    first = pmap_compat.unreplicate(y)
    again = pmap_compat.replicate(first, devices(0, 1))
    got = [np.asarray(v).astype(np.int8) for v in (y, first, again)]
    assert_close(got, [x, x[0], x[[0, 0]]])
