"""Features of today's JAX that the legacy engine never met, and places where it failed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from pmap_compat import pmap, sharding, to_global
from pmap_compat._jax import VERSION
from pmap_compat._jax.extras import is_plain
from tests.support import assert_close, devices, identity, needs_our_engine, plus_total, ramp

pytestmark = needs_our_engine
X = ramp(4, 2)


def mesh_of(kind, size=4):
    return jax.make_mesh((size,), ("x",), axis_types=(getattr(jax.sharding.AxisType, kind),))


@pytest.mark.parametrize("spec", [(), ("x",)])
@pytest.mark.parametrize("wrap", [identity, jax.jit])
def test_inputs_on_an_explicit_mesh(spec, wrap):
    x = jax.device_put(X, NamedSharding(mesh_of("Explicit"), PartitionSpec(*spec)))
    f = wrap(pmap(plus_total, "i"))
    assert_close([f(x), f(x)], [X + X.sum(0)] * 2)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize("wrap", [identity, jax.jit, jax.vmap])
def test_calls_inside_set_mesh(kind, size, wrap):
    if wrap is jax.vmap and is_plain() and VERSION < (0, 10):
        pytest.skip("public JAX of that age cannot leave the mesh under vmap")
    x = ramp(4, 4)
    f = pmap(lambda v: v + jnp.ones(()) * lax.axis_index("i"), "i")
    wanted = x + (np.arange(4) if wrap is jax.vmap else np.arange(4)[:, None])
    with jax.set_mesh(mesh_of(kind, size)):
        got = wrap(f)(x)
    assert_close(got, wanted)


LAYOUT_USERS = {
    "call": lambda: pmap(identity),
    "reversed": lambda: pmap(identity, devices=devices(3, 2, 1, 0)),
    "unmapped": lambda: lambda x: pmap(lambda _, y: y, in_axes=(0, None))(X, x)[0],
    "compiled": lambda: pmap(identity).lower(ramp(4, 2, 3)).compile(),
    "to_global": lambda: lambda x: to_global(x, mesh=mesh_of("Auto")),
    "copy": lambda: jnp.copy,
}


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("make", LAYOUT_USERS.values(), ids=LAYOUT_USERS)
def test_an_input_with_its_own_memory_layout(make, patched, request):
    from jax.experimental.layout import Format, Layout

    if patched:
        request.getfixturevalue("installed")
    x, f = ramp(4, 2, 3), make()
    rows = pmap(identity)(x).sharding
    for place in [rows] + [Format(Layout((0, 2, 1)), rows)] * 2:
        assert_close(f(jax.device_put(x, place)) + 1, x + 1)


def test_a_jit_around_the_map_uses_its_devices_and_takes_row_zero_for_none():
    f = jax.jit(lambda x: pmap(identity, out_axes=None, devices=devices(4, 5, 6, 7))(x) + x)
    assert f(X).devices() == set(devices(4, 5, 6, 7))
    assert_close(f(X), X + X[0])


def test_callbacks_work_under_jit():
    f = jax.jit(pmap(lambda x: jax.pure_callback(lambda v: np.asarray(v) * 2, x, x)))
    assert_close(f(pmap(identity)(X)), 2 * X)


def test_a_map_inside_shard_map_is_refused():
    specs = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(), "check_vma": False}
    f = jax.shard_map(pmap(identity), mesh=sharding.FIRST_DIM.mesh, **specs)
    with pytest.raises(NotImplementedError, match="inside a shard_map"):
        jax.jit(f)(ramp(8))


def test_a_donated_array_that_shares_some_devices_stays_whole():
    f = pmap(jnp.negative, donate_argnums=0)
    for _ in range(2):
        x = pmap(identity, devices=devices(2, 1, 0))(ramp(3, 2))
        f(x)
        assert_close(x, ramp(3, 2))


@pytest.mark.parametrize("ahead_of_time", [False, True])
@pytest.mark.parametrize("value", [X, jax.random.split(jax.random.key(0), 4)], ids=["data", "keys"])
def test_misused_donation_in_a_warm_call_is_an_error_and_no_crash(ahead_of_time, value):
    fresh = pmap(identity)
    f = pmap(lambda a, b: (a, b), donate_argnums=0)
    f = f.lower(value, value).compile() if ahead_of_time else f
    used = fresh(value)
    f(fresh(value), fresh(value)), f(used, fresh(value))
    with pytest.raises(ValueError, match=r"argument b .* has been deleted"):
        f(fresh(value), used)
    with pytest.raises(ValueError, match=r"the same (array|call)"):
        f(*[fresh(value)] * 2)
    assert (f(fresh(value), fresh(value))[1] == fresh(value)).all()


def test_misused_donation_is_refused_before_the_launch():
    x = pmap(identity)(X)
    with pytest.raises(ValueError, match=r"argument a and argument b\[0\] are the same array"):
        pmap(lambda a, b: a + b[0], donate_argnums=0)(x, [x])
    x.delete()
    with pytest.raises(RuntimeError, match=r"argument x .* has been deleted"):
        pmap(identity)(x)


def test_stages_describe_the_program_in_the_callers_terms():
    f = pmap(lambda n, tree: {"y": tree["x"] * n}, static_broadcasted_argnums=0, donate_argnums=1)
    traced = f.trace(2, {"x": X})
    lowered = traced.lower()
    compiled = lowered.compile()
    assert isinstance(lowered, jax.stages.Lowered) and isinstance(compiled, jax.stages.Compiled)
    assert "shard_map" in str(traced.jaxpr)
    assert traced.out_info["y"].shape == (4, 2)
    assert lowered.donate_argnums == (0,) and lowered.args_info[0][0]["x"].donated
    assert compiled.input_shardings[0][0]["x"] == compiled.output_shardings["y"]
    assert_close([compiled({"x": X}), compiled(2, {"x": X})], [{"y": 2 * X}] * 2)
    with pytest.raises(TypeError, match="static arguments"):
        compiled(3, {"x": X})
    with pytest.raises(TypeError, match="transformations"):
        jax.jit(compiled)({"x": X})


def test_a_program_for_more_devices_lowers_but_does_not_compile():
    lowered = pmap(plus_total, "i").lower(ramp(16))
    assert "num_partitions = 16" in lowered.as_text()
    with pytest.raises(ValueError, match="only 8"):
        lowered.compile()


def test_the_program_text_is_the_same_for_each_wrapping():
    """Or the persistent compilation cache would miss."""
    texts = {
        pmap(lambda x, name=name: lax.psum(x, name), name).lower(X).as_text()
        for name in (object(), "a")
    }
    assert len(texts) == 1
