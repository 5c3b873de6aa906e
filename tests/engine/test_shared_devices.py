"""Rows that share a device mean what rows with a device each do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pmap_compat import pmap
from tests.support import assert_close, needs_our_engine, ramp

pytestmark = needs_our_engine
N = np.arange(8, dtype=np.int32)
HALVES = [[0, 1, 2, 3], [4, 5, 6, 7]]


def halvings(n):
    """It never ends for 0."""
    return lax.while_loop(lambda c: c[0] != 1, lambda c: (c[0] // 2, c[1] + 1), (n, 0))[1]


def loop_in_a_loop(n):
    return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] + halvings(c[0])), (n, 0))[
        1
    ]


def groups_stop_apart(n):
    def goes_on(v):
        return lax.pmax(v, "i", axis_index_groups=HALVES) < 40

    return lax.while_loop(goes_on, lambda v: v + lax.psum(v, "i", axis_index_groups=HALVES), n)


def guarded_collective(n):
    def endless():
        return halvings(lax.pmin(n, "i"))

    return lax.cond(lax.pmin(n, "i") > 0, endless, lambda: lax.psum(n, "i"))


def guarded_write(n):
    ref = jax.ref.new_ref(jnp.zeros(2, np.int32))
    lax.cond(n % 2 == 0, lambda: ref.__setitem__(0, n), lambda: None)
    lax.while_loop(lambda i: i < n, lambda i: (jax.ref.addupdate(ref, 1, i), i + 1)[1], 0)
    return ref[...]


def solved(n):
    def matvec(v):
        return v * 3 + lax.pmean(v, "i")

    def iterate(matvec, b):
        return lax.fori_loop(0, 9, lambda _, v: v + (b - matvec(v)) / 4, b)

    return lax.custom_linear_solve(matvec, n * 1.0, iterate)


with_a_rule = custom_vmap(lambda n: n + lax.psum(n, "i"))
with_a_rule.def_vmap(lambda size, is_batched, n: (n * 0, True))
stranger_p = Primitive("stranger")
stranger_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(stranger_p, mlir.lower_fun(lambda x: x * 3, multiple_results=False))
batching.primitive_batchers[stranger_p] = lambda args, dims: (args[0], dims[0])  # It is wrong.

BODIES = {
    "guarded loop": lambda n: lax.cond(n > 0, halvings, lambda n: -1, n),
    "guard by index": lambda n: lax.switch(lax.axis_index("i"), [abs, jax.jit(halvings)], n),
    "guarded scan": lambda n: lax.cond(n > 0, lambda: lax.map(halvings, n * N[1:3]), lambda: N[:2]),
    "vmapped loop": lambda n: lax.cond(n > 0, jax.vmap(halvings), abs, n * N[1:3]),
    "loop in a loop": loop_in_a_loop,
    "groups stop apart": groups_stop_apart,
    "guarded collective": guarded_collective,
    "guarded write": guarded_write,
    "guarded key": lambda n: jax.random.bits(
        lax.cond(n > 3, jax.random.key, lambda n: jax.random.key(0), n)
    ),
    "solve": solved,
    "by platform": lambda n: lax.platform_dependent(
        n, cpu=lambda n: halvings(n + 1) + lax.psum(n, "i"), default=abs
    ),
    "loop on a callback": lambda n: halvings(jax.pure_callback(lambda v: v + 1, n, n)),
    "composite": lax.composite(lambda n: n + lax.psum(n, "i"), "tests.total"),
    "custom_vmap": with_a_rule,
    "unknown primitive": stranger_p.bind,
    "ragged_dot": lambda n: lax.ragged_dot(ramp(4, 2) * n, ramp(2, 2, 3), jnp.array([1, 3])),
    "linear_call": lambda n: jax.custom_derivatives.linear_call(jnp.multiply, jnp.multiply, 2, n),
    "gamma": lambda n: jax.random.gamma(jax.random.key(n), 2.0),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_the_answer_is_that_of_a_device_for_each_row(body):
    shared = pmap(body, "i", devices=jax.devices()[:3], oversubscribe=True)
    assert_close(shared(N), pmap(body, "i")(N))


@pytest.mark.parametrize("name", ["guarded loop", "groups stop apart", "guarded write", "solve"])
def test_so_it_is_when_the_rows_take_turns(name):
    in_turns = pmap(BODIES[name], "i", devices=jax.devices()[:3], rows_at_once=2)
    assert_close(in_turns(N), pmap(BODIES[name], "i")(N))


def test_a_guarded_loop_ends_under_a_jit_that_has_one_device(installed):
    f = jax.jit(jax.pmap(BODIES["guarded loop"]))
    with pytest.warns(UserWarning, match="runs on 1 device"):
        assert f(jax.device_put(N, jax.devices()[0])).tolist() == [-1, 0, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize(
    "callback",
    [jax.debug.callback, lambda f, *args: io_callback(f, None, *args)],
    ids=["debug", "io"],
)
def test_a_callback_runs_just_for_the_rows_that_reach_it(callback):
    seen = []

    def note(n):
        callback(lambda *v: seen.append(tuple(map(int, v))), n, lax.axis_index("i"))
        return n - 1

    def body(n):
        return lax.cond(n % 3 == 1, lambda: lax.while_loop(lambda v: v > 5, note, n + 2), lambda: n)

    pmap(body, "i", devices=jax.devices()[:3], oversubscribe=True)(N)
    jax.effects_barrier()
    assert sorted(seen) == [(6, 4), (6, 7), (7, 7), (8, 7), (9, 7)]


def test_an_unknown_collective_is_an_error():
    unknown_p = Primitive("pmedian")
    unknown_p.def_abstract_eval(lambda aval, axis_name: aval)
    with pytest.raises(NotImplementedError, match="pmedian uses a named axis"):
        pmap(lambda x: unknown_p.bind(x, axis_name="i"), "i")(N)


def temporary_bytes(body, *args, **options):
    compiled = pmap(body, "i", oversubscribe=True, **options).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_a_branch_does_not_copy_shared_weights_for_each_row():
    def body(w, x):
        return lax.cond(x[0] > 0, lambda: w @ x, lambda: x @ w)

    w = ramp(256, 256)
    assert temporary_bytes(body, w, ramp(800, 256), in_axes=(None, 0)) < 4 * w.nbytes


def test_a_gather_in_groups_builds_no_table_for_each_row():
    def body(x):
        return lax.all_gather(x, "i", axis_index_groups=np.arange(800).reshape(2, -1).tolist())[7]

    lowered = pmap(body, "i", oversubscribe=True).lower(ramp(800))
    assert "800x400" not in lowered.as_text()
    assert_close(lowered.compile()(ramp(800)), np.repeat([8, 408], 400))


def test_a_jitted_function_with_a_collective_stays_one_function():
    layer = jax.jit(lambda x: jnp.sin(lax.pmean(x, "i")))
    text = pmap(lambda x: layer(layer(layer(x))), "i").lower(ramp(4)).as_text()
    assert text.count("stablehlo.all_reduce") == 1
