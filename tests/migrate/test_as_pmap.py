import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pmap_compat import as_pmap, from_pmap_layout, pmap, replicate, to_pmap_layout
from pmap_compat._arrays.layout import is_row_sharding
from pmap_compat._roles.leading_axis import Layout
from tests.support import Counted, assert_close, device_ids, devices, needs_our_engine, ramp

pytestmark = needs_our_engine


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["weights", "seen"], meta_fields=["name"]
)
@dataclasses.dataclass
class State:
    weights: object
    seen: object
    name: str = "model"


STATE = {"seen": "rows", ...: "replicated"}


def legacy_step(state, x, scale, shift):
    weights = state.weights - scale * lax.pmean(x.mean(0), "i") + shift
    return State(weights, state.seen + x.sum()), 2 * x


def moved_step(state, x, scale, shift):
    assert (state.weights.shape, x.shape, type(scale)) == ((3,), (8, 3), int)
    return State(
        state.weights - scale * x.mean(0) + shift, state.seen + x.reshape(4, -1).sum(1)
    ), 2 * x


@pytest.mark.parametrize("wrap", [functools.partial(jax.jit, static_argnums=2), lambda f: f])
def test_callers_see_what_the_pmap_gave(wrap):
    old = pmap(legacy_step, "i", in_axes=(0, 0, None, None), static_broadcasted_argnums=2)
    new = as_pmap(
        wrap(moved_step), in_roles=(STATE, "batch", "static", None), out_roles=(STATE, "batch")
    )
    got = wanted = State(replicate(ramp(3), devices(0, 1, 2, 3)), ramp(4))
    for scale in (1, 2, 2):
        wanted, wanted_x = old(wanted, ramp(4, 2, 3), scale, 0.5)
        got, got_x = new(got, ramp(4, 2, 3), scale, jax.device_put(0.5, devices(7)[0]))
        assert_close((got, got_x), (wanted, wanted_x))
    assert got.weights.sharding == wanted.weights.sharding


def test_donation_frees_and_the_function_is_traced_once():
    counted = Counted(lambda w, x: w + x.sum())
    step = jax.jit(counted, donate_argnums=0)
    step = as_pmap(step, in_roles=("replicated", "batch"), out_roles="replicated")
    weights, batch = replicate(ramp(3)), pmap(jnp.sin)(ramp(8, 2))
    for _ in range(3):
        before, weights = weights, step(weights, batch)
        assert before.is_deleted() and not batch.is_deleted()
    assert counted.traces == 1


@pytest.mark.parametrize("explicit", [False, True])
def test_a_shard_map_on_a_mesh_of_its_own_with_keys(explicit):
    def noisy(key, x):
        return lax.psum(x * jax.random.normal(key.reshape(())), "i")

    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh = Mesh(jax.devices(), ("i",), axis_types=(kind,))
    moved = jax.shard_map(noisy, mesh=mesh, in_specs=P("i"), out_specs=P())
    roles = {"in_roles": ("rows", "batch"), "out_roles": "replicated"}
    args = jax.random.split(jax.random.key(0), 8), ramp(8, 2)
    for fun in (jax.jit(moved), moved):
        adapted = as_pmap(fun, **roles, mesh=mesh if explicit else None)
        assert_close(adapted(*args), pmap(noisy, "i")(*args))


def test_keywords_nests_and_transformations():
    total = jax.jit(lambda x, *, w: (w * x).sum())
    roles = {"in_roles": ("batch",), "keyword_roles": {"w": "replicated"}}
    f = as_pmap(total, **roles, out_roles="replicated")
    assert_close(jax.jit(f)(ramp(8, 2), w=np.full(8, 2.0)), np.full(8, 272))
    assert_close(jax.grad(lambda x: f(x, w=np.ones(8))[0])(ramp(8, 2)), np.ones((8, 2)))
    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("i", "j"))
    nested = as_pmap(total, **roles, out_roles="replicated", mesh=mesh)
    assert_close(nested(ramp(2, 4, 2), w=np.ones((2, 4))), np.full((2, 4), 136))


def test_the_conversions_undo_each_other_on_the_same_devices():
    mesh = Mesh(devices(5, 2), ("data",))
    tree = {"w": replicate(ramp(3), devices(5, 2)), "x": ramp(2, 2, 3), "r": ramp(2), "s": "text"}
    roles = {"w": "replicated", "x": "batch", "r": "rows", "s": "static"}
    moved = from_pmap_layout(tree, roles, mesh=mesh)
    assert moved["w"].sharding.is_equivalent_to(NamedSharding(mesh, P()), 1)
    assert moved["x"].sharding.is_equivalent_to(NamedSharding(mesh, P("data")), 2)
    assert_close([moved[name] for name in "wxr"], [ramp(3), ramp(4, 3), ramp(2)])
    back = to_pmap_layout(moved, roles)
    assert back.pop("s") == tree.pop("s")
    assert_close(back, tree)
    assert all(is_row_sharding(x.sharding) and device_ids(x) == [5, 2] for x in back.values())


def test_no_conversion_communicates():
    layout, roles = Layout.on(Mesh(jax.devices(), ("i",))), ("replicated", "batch", "rows")

    def there_and_back(arrays):
        return layout.add_axes([2 * x for x in layout.drop_axes(arrays, roles)], roles)

    arrays = [replicate(ramp(2, 3))] * 3
    text = jax.jit(there_and_back).lower(arrays).compile().as_text()
    assert "multiply" in text and "all-" not in text and "collective" not in text


@pytest.mark.parametrize(
    ("in_roles", "out_roles", "x", "message"),
    [
        ("replicated", "rows", ramp(8, 2), r"args\[0\] has the role 'replicated', but its rows"),
        ("batch", "rows", ramp(8), r"args\[0\] has shape \(8,\).*\(8, batch, ...\)"),
        ("replicated", "rows", 1.0, "has the role None"),
        ("rows", "rows", ramp(9), r"needs \(8, ...\)"),
        ("sharded", "rows", ramp(8), "in_roles is 'sharded', but a role is"),
        (("rows", "rows"), "rows", ramp(8), r"has roles for \[0, 1\].*has \[0\]"),
        (({"wieghts": "rows", ...: "rows"},), "rows", State(ramp(8), ramp(8)), "wieghts"),
        ("replicated", "batch", np.ones((8, 3)), r"result has shape \(3,\).*multiple of the 8"),
    ],
)
def test_roles_that_do_not_fit_are_named(in_roles, out_roles, x, message):
    with pytest.raises(ValueError, match=message):
        as_pmap(jax.jit(lambda x: x), in_roles=in_roles, out_roles=out_roles)(x)


def test_the_structure_of_the_result_follows_the_shapes():
    def columns(x):
        return {f"c{i}": x[:, i] for i in range(x.shape[1])} if x.shape[1] < 3 else [x[:, 0]]

    new = as_pmap(jax.jit(columns), in_roles="batch", out_roles="batch")
    for width in (1, 2, 3, 1):
        x = ramp(4, 2, width)
        assert_close(new(x), pmap(columns)(x))
        assert jax.tree.structure(new(x)) == jax.tree.structure(columns(x[0]))
