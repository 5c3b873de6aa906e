import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

from pmap_compat import pmap
from tests.support import (
    assert_close,
    devices,
    identity,
    legacy_fails,
    needs_checkify,
    plus_total,
    ramp,
)

pytestmark = pytest.mark.filterwarnings("ignore:The jitted function .* includes a pmap")
X = ramp(4, 2) / 8


def wavy(x):
    return jnp.sin(x) * lax.psum(x, "i")


def reference(x):
    return jnp.sin(x) * x.sum(0)


TRANSFORMS = {
    "jit": lambda f: jax.jit(f)(X),
    "vmap": lambda f: jax.vmap(f, 1, 2)(ramp(4, 3, 2) / 8),
    "vmap inside": lambda f: jax.vmap(f)(ramp(3, 4, 2) / 8),
    "scan": lambda f: lax.scan(lambda x, _: (f(x), x.sum()), X, None, 2),
    "cond": lambda f: lax.cond(True, f, identity, X),
    "jvp": lambda f: jax.jvp(f, (X,), (X * 2,)),
    "grad": lambda f: jax.grad(lambda x: (f(x) ** 2)[0].sum())(X),
    "grad of jit": lambda f: jax.grad(lambda x: jax.jit(f)(x).sum())(X),
    "jit of grad": lambda f: jax.jit(jax.grad(lambda x: f(x).sum()))(X),
    "grad of remat": lambda f: jax.grad(lambda x: jax.checkpoint(f)(x).sum())(X),
    "grad of scan": lambda f: jax.grad(
        lambda x: lax.scan(lambda c, _: (f(c), ()), x, None, 2)[0].sum()
    )(X),
    "hessian": lambda f: jax.hessian(lambda x: f(x).sum())(X),
    "grad of grad": lambda f: jax.grad(lambda x: jax.grad(lambda y: f(y).sum())(x).sum())(X),
    "committed": lambda f: jax.grad(lambda x: f(x).sum())(jax.device_put(X, devices(6)[0])),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transformed_map_equals_the_transformed_whole_array_function(transform):
    assert_close(transform(pmap(wavy, "i")), transform(reference))


def test_an_unmapped_or_closed_over_input_receives_every_rows_gradient():
    passed = jax.grad(lambda w: pmap(jnp.multiply, in_axes=(None, 0))(w, X).sum())
    closed = jax.grad(lambda w: pmap(lambda x: w * x)(X).sum())
    assert_close([passed(2.0), closed(2.0), closed(3.0)], [X.sum()] * 3)


def test_psum_inside_transposes_to_psum():
    f = pmap(jax.grad(lambda w, x: lax.psum(w * x, "i")), "i", in_axes=(None, 0))
    assert_close(f(2.0, ramp(4)), 4 * ramp(4))


@pytest.mark.parametrize("wrap", [identity, jax.jit])
def test_a_custom_backward_rule_may_use_the_axis(wrap):
    f = jax.custom_vjp(identity)
    f.defvjp(lambda x: (x, None), lambda _, g: (lax.psum(g, "i") * 3,))
    assert_close(jax.grad(lambda x: wrap(pmap(f, "i"))(x).sum())(X), np.full((4, 2), 12))


def test_results_that_do_not_depend_on_the_input_have_no_tangent():
    def loss(x):
        moving, fixed, count = pmap(lambda v: (v * 2, jnp.zeros(2), v.argmax()))(x)
        return (moving + jnp.sqrt(fixed)).sum() + count.sum()

    assert_close(jax.jvp(loss, (X,), (X,))[1], 2 * X.sum())


@legacy_fails("cannot differentiate out_axes=None")
def test_the_gradient_of_an_unmapped_result_is_the_first_rows():
    gradient = jax.grad(lambda x: pmap(wavy, "i", out_axes=None)(x).sum())(X)
    assert_close(gradient, jax.grad(lambda x: reference(x)[0].sum())(X))


def test_a_collective_may_name_a_vmap_outside_the_map():
    x = ramp(3, 4)
    got = jax.vmap(pmap(lambda v: lax.psum(v, ("outer", "i")), "i"), axis_name="outer")(x)
    assert_close(got, np.full((3, 4), x.sum()))


def test_eval_shape_needs_no_devices():
    assert jax.eval_shape(pmap(plus_total, "i"), ramp(100, 2)).shape == (100, 2)


@needs_checkify
def test_checkify_reports_a_row_that_fails():
    def bounded(x):
        checkify.check(x < 3, "too large: {}", x)
        return x * 2

    checked = checkify.checkify(lambda x: pmap(bounded)(x) + 1)
    error, result = checked(ramp(3))
    assert "too large: 3" in error.get()
    assert_close(result, 2 * ramp(3) + 1)
    assert checked(ramp(2))[0].get() is None


@needs_checkify
def test_checkify_keeps_checks_before_inside_and_after_apart():
    def f(x, limits):
        checkify.check(x.max() < limits[0], "before")
        y = pmap(lambda v: (checkify.check(v < limits[1], "inside"), v)[1])(x)
        checkify.check(y.max() < limits[2], "after")
        return y

    for i, wanted in enumerate(["before", "inside", "after"]):
        error, _ = checkify.checkify(f)(ramp(2), jnp.where(np.arange(3) == i, 0, 9))
        assert error.get().startswith(wanted)


def test_debug_nans_raises_on_a_warm_call_too():
    f = pmap(jnp.log)
    with jax.debug_nans(True):
        f(ramp(2)), f(ramp(2))
        with pytest.raises(FloatingPointError):
            f(-ramp(2))


def test_disable_jit_runs_the_python_on_each_call():
    calls = []
    f = pmap(lambda x: (calls.append(1), plus_total(x))[1], "i")
    with jax.disable_jit():
        assert_close([f(X), f(X)], [X + X.sum(0)] * 2)
    assert len(calls) == 2


def test_a_compiled_function_takes_what_the_plain_call_takes():
    f = pmap(lambda x, n, *, y: x["a"] * n + y, static_broadcasted_argnums=1)
    compiled = f.lower({"a": jax.ShapeDtypeStruct((4, 2), np.float32)}, 3, y=X).compile()
    for x in [X, X, jax.device_put(X, devices(7)[0]), pmap(identity)(X)]:
        assert_close(compiled({"a": x}, y=X), 4 * X)
    with pytest.raises(TypeError):
        compiled({"a": ramp(4, 3)}, y=X)
