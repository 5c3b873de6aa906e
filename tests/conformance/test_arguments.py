import collections
import enum
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pmap_compat import pmap
from tests.support import assert_close, identity, legacy_fails, plus_total, ramp


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_each_row_runs_the_function(rows):
    x = ramp(rows, 2)
    assert_close(pmap(plus_total, "i")(x), x + x.sum(0))


@pytest.mark.parametrize(("in_axis", "out_axis"), [(1, 0), (0, 2), (2, 1)])
def test_axes_choose_where_rows_come_from_and_go(in_axis, out_axis):
    x = ramp(2, 3, 4)
    got = pmap(plus_total, "i", in_axes=in_axis, out_axes=out_axis)(x)
    assert_close(got, np.moveaxis(x + x.sum(in_axis, keepdims=True), in_axis, out_axis))


@legacy_fails("mishandles negative axes")
def test_negative_axes_mean_what_they_do_to_vmap():
    x = ramp(2, 3, 4)
    assert_close(pmap(identity, in_axes=-1, out_axes=-2)(x), np.moveaxis(x, 2, 1))


def test_axes_are_prefix_trees():
    Pair = collections.namedtuple("Pair", "left right")
    swap = pmap(
        lambda pair, extra: Pair(pair.right, pair.left + extra["a"]),
        in_axes=(Pair(0, None), {"a": 1}),
        out_axes=Pair(None, 0),
    )
    got = swap(Pair(ramp(4, 3), ramp(2)), {"a": ramp(3, 4)})
    assert_close(got, Pair(ramp(2), ramp(4, 3) + ramp(3, 4).T))


@pytest.mark.parametrize("empty", [None, (), {}])
def test_an_empty_argument_does_not_shift_the_axes_of_the_others(empty):
    def loss(params, state, batch):
        return lax.pmean(jnp.mean((params["w"] * batch["x"] - batch["y"]) ** 2), "i")

    step = pmap(loss, "i", in_axes=(None, None, 0))
    assert_close(step({"w": 2.0}, empty, {"x": ramp(4, 1), "y": ramp(4, 1)}), np.full(4, 7.5))


def test_keyword_arguments_map_over_their_first_axis_whatever_in_axes_says():
    f = pmap(lambda x, *, b, a: x + a - 2 * b, in_axes=None)
    assert_close(f(1.0, b=ramp(4), a=10 * ramp(4)), 1 + 8 * ramp(4))


def test_static_arguments_are_python_values_told_apart_by_type():
    f = pmap(lambda text, x: x * len(repr(text)), static_broadcasted_argnums=0)
    assert_close([f(value, ramp(2)) for value in (1, True, 1.0)], [ramp(2) * n for n in (1, 4, 3)])


def test_in_axes_may_stop_before_a_trailing_static_argument():
    f = pmap(lambda x, n: x[:n], in_axes=(0,), static_broadcasted_argnums=[1])
    assert_close(f(ramp(2, 3), 2), ramp(2, 3)[:, :2])


def test_it_decorates_functions_and_methods():
    class Scaler:
        factor = 3

        @functools.partial(pmap, static_broadcasted_argnums=0)
        def scale(self, x):
            """Scales."""
            return x * self.factor

    assert_close(Scaler().scale(ramp(2)), 3 * ramp(2))
    assert type(Scaler.scale).__name__ == "PmapFunction"
    assert (Scaler.scale.__name__, Scaler.scale.__doc__) == ("scale", "Scales.")
    assert str(inspect.signature(Scaler.scale)) == "(self, x)"


@pytest.mark.parametrize("name", ["", 'é "x', object(), enum.Enum("Axis", "batch").batch])
def test_any_hashable_names_the_axis(name):
    f = pmap(lambda x: lax.psum(x, name) + lax.axis_index(name), name)
    assert_close(f(ramp(4)), 10 + np.arange(4))


def test_out_axes_none_takes_the_first_row():
    assert_close(pmap(identity, out_axes=None)(ramp(4, 2)), ramp(2))


def test_weak_types_survive_in_both_directions():
    half = ramp(2, dtype=jnp.bfloat16)
    assert pmap(jnp.multiply, in_axes=(0, None))(half, 2.0).dtype == jnp.bfloat16
    assert (pmap(lambda x: 2.0)(half) * half).dtype == jnp.bfloat16


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["called", "jitted"])
def test_an_empty_leaf_may_come_beside_others(wrap):
    f = wrap(pmap(lambda x, empty: (x + empty.sum(), empty)))
    full, empty = f(ramp(4), ramp(4, 0, dtype=np.int32))
    assert_close(full, ramp(4))
    assert (empty.shape, empty.dtype) == ((4, 0), np.int32)


def test_empty_rows_keep_their_shape():
    for _ in range(2):
        got = pmap(plus_total, "i")(np.zeros((4, 0), np.float32))
        assert np.asarray(got).shape == (4, 0)
        assert got.addressable_shards[0].data.shape == (1, 0)


def test_float0_passes_in_and_out():
    gradient = pmap(jax.grad(lambda n: 1.0 * n, allow_int=True))(np.arange(2))
    assert (gradient.dtype, gradient.shape) == (jax.dtypes.float0, (2,))
    assert_close(pmap(lambda x, _: x)(ramp(2), gradient), ramp(2))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_each_row_draws_from_its_own_key(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 4)
    wanted = np.stack([jax.random.normal(key, (2,)) for key in keys])
    relay, draw = pmap(identity), pmap(lambda key: jax.random.normal(key, (2,)))
    for _ in range(2):
        assert_close([draw(keys), draw(relay(keys))], [wanted, wanted])


def test_pmap_with_options_alone_is_a_decorator():
    @pmap(axis_name="i", out_axes=None)
    def total(x):
        return jax.lax.psum(x, "i")

    assert total(ramp(3)) == 6 and total.__name__ == "total"
