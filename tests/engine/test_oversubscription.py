import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from pmap_compat import pmap, unreplicate
from tests.support import assert_close, device_ids, identity, needs_our_engine, plus_total, ramp

pytestmark = needs_our_engine


def packed(function, on=4, **options):
    return pmap(function, "i", devices=jax.devices()[:on], oversubscribe=True, **options)


@pytest.mark.parametrize(("rows", "on"), [(11, 4), (8, 1), (16, 8), (10, 8), (2, 4)])
def test_any_size_runs_and_can_be_fed_back(rows, on):
    x, f = ramp(rows, 2), packed(lambda v: v - lax.pmean(v, "i") + lax.psum(1, "i"), on)
    assert_close([f(x), f(f(f(jnp.asarray(x))))], [x - x.mean(0) + rows] * 2)
    assert_close(unreplicate(f(x)), x[0] - x.mean(0) + rows)


def test_with_enough_devices_it_changes_nothing():
    plain, flagged = pmap(plus_total, "i"), pmap(plus_total, "i", oversubscribe=True)
    assert plain.lower(ramp(4)).as_text() == flagged.lower(ramp(4)).as_text()


@pytest.mark.parametrize("rows", [11, 12])
def test_rows_are_spread_and_a_body_without_collectives_has_none(rows):
    f = packed(lambda n: lax.fori_loop(0, n.astype(int), lambda _, v: v + 2, 0.0))
    text = f.lower(ramp(rows)).compile().as_text()
    assert not any(name in text for name in ("all-reduce", "all-gather", "collective-permute"))
    assert device_ids(f(ramp(rows))) == [0, 1, 2, 3]
    assert_close(f(ramp(rows)), 2 * ramp(rows))


@pytest.mark.parametrize("wrap", [identity, jax.jit])
def test_padding_reaches_no_gradient(wrap):
    x = ramp(11, 2) / 8
    f = wrap(packed(lambda w, v: jnp.log(v) * lax.psum(w * v, "i"), in_axes=(None, 0)))
    got = jax.grad(lambda w, x: f(w, x).sum(), (0, 1))(2.0, x)
    assert_close(got, jax.grad(lambda w, x: (jnp.log(x) * (w * x).sum(0)).sum(), (0, 1))(2.0, x))


def test_effects_happen_once_per_real_row_and_only_on_the_branch_taken():
    seen = []

    def body(x):
        lax.cond(
            x > 8, lambda: jax.debug.callback(lambda v: seen.append(-float(v)), x), lambda: None
        )
        return io_callback(lambda v: (seen.append(float(v)), v)[1], x, x)

    assert_close(packed(body)(ramp(11)), ramp(11))
    jax.effects_barrier()
    assert sorted(seen) == [-11, -10, -9, *range(1, 12)]


def test_operations_that_vmap_would_change_or_refuse():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 6)
    assert_close(packed(jax.random.bits, 2)(keys), pmap(jax.random.bits)(keys))
    doubled = packed(lambda x: jax.pure_callback(lambda v: np.asarray(v) * 2, x, x))
    assert_close(doubled(ramp(7, 2)), 2 * ramp(7, 2))


def test_keys_and_other_axes_pass_through_padding():
    keys = jax.random.split(jax.random.key(0), (2, 7))
    got = packed(identity, in_axes=1, out_axes=0)(keys)
    assert_close(jax.random.key_data(got), jax.random.key_data(keys.T))
    assert_close(packed(identity, out_axes=None)(ramp(7, 2)), ramp(2))


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int32, jnp.bfloat16])
def test_reductions_of_each_dtype_match_a_larger_machine(dtype):
    x = np.array([200, 1, 1, 1, 0, 1, 1]).astype(dtype)

    def body(v):
        return [reduce(v, "i") for reduce in (lax.psum, lax.pmax, lax.pmin)]

    got, wanted = packed(body, 2)(x), pmap(body, "i")(x)
    assert [leaf.dtype for leaf in got] == [leaf.dtype for leaf in wanted]
    assert_close(got, wanted)


def test_groups_may_leave_a_loop_at_different_times():
    def body(x):
        def group_total(v):
            return lax.psum(v, "i", axis_index_groups=[[0, 1, 2], [3, 4, 5]])

        return lax.while_loop(lambda v: group_total(v) < 100, lambda v: v * 2, x)

    assert_close(packed(body, 2)(ramp(6)), ramp(6) * np.repeat([32, 8], 3))


@pytest.mark.parametrize(("outer", "inner"), [(True, False), (False, True)])
def test_either_level_of_a_nest_may_ask_for_it(outer, inner):
    x = ramp(3, 5)
    f = pmap(
        pmap(lambda v: lax.psum(v, ("i", "j")) * v, "j", oversubscribe=inner),
        "i",
        oversubscribe=outer,
    )
    assert_close(f(x), x * x.sum())


def test_the_inner_flag_does_not_cover_the_outer_rows():
    with pytest.raises(ValueError, match="only 8"):
        pmap(pmap(identity, oversubscribe=True))(ramp(9, 2))


@pytest.mark.parametrize("collective", ["all_to_all", "psum_scatter", "all_gather", "psum"])
def test_groups_of_an_outer_axis_work_where_only_the_inner_one_is_packed(collective):
    def body(v):
        axes = (0, 0) if collective == "all_to_all" else ()
        return getattr(lax, collective)(v, "i", *axes, axis_index_groups=[[0, 3], [2, 1]])

    x = ramp(4, 2, 2)
    assert_close(packed(pmap(body))(x), pmap(pmap(body), "i")(x))


@pytest.mark.parametrize(("on", "k"), [(1, None), (1, 1), (2, None), (4, None)])
def test_a_callback_in_a_nest_runs_as_often_as_with_a_device_for_each_row(on, k):
    seen = []

    def noting(level, inner):
        def note():
            jax.debug.callback(lambda: seen.append(level))

        def body(v):
            lax.cond(v.sum() > 0, note, lambda: None)
            return inner(v)

        return body

    nest = noting("outer", pmap(noting("middle", pmap(noting("inner", identity)))))
    jax.block_until_ready(packed(nest, on, rows_at_once=k)(ramp(2, 1, 3)))
    jax.effects_barrier()
    assert [seen.count(level) for level in ("outer", "middle", "inner")] == [6, 6, 6]


@pytest.mark.parametrize("k", [None, 1])
def test_a_device_with_only_padding_joins_a_loop_of_collectives(k):
    def body(v):
        def swap(u):
            return lax.ppermute(u, "i", [(0, 1), (1, 0)]) + 1

        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, swap(c[1])), (0, v))[1]

    x = ramp(2, 5)  # Five rows on four devices leave the last of them without one.
    assert_close(packed(pmap(body), 8, rows_at_once=k)(x), x[::-1] + 3)
