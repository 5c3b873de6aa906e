import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from pmap_compat import axis_index_groups, flatten_axes, pmap, unflatten_axes
from tests.support import assert_close, device_ids, devices, identity, needs_our_engine, ramp

X = ramp(2, 4, 3)


@needs_our_engine
def test_nested_flattened_and_shard_map_agree():
    def body(x):
        return lax.psum(x, "j") / lax.pmax(x, "i")

    def flat_body(x):
        inner, outer = (axis_index_groups((2, 4), axis) for axis in (1, 0))
        return lax.psum(x, "n", axis_index_groups=inner) / lax.pmax(x, "n", axis_index_groups=outer)

    mesh, spec = Mesh(np.array(jax.devices()).reshape(2, 4), ("i", "j")), PartitionSpec("i", "j")
    results = [
        pmap(pmap(body, "j"), "i")(X),
        unflatten_axes(pmap(flat_body, "n")(flatten_axes(X)), (2, 4)),
        jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec)(X),
    ]
    assert_close(results, [X.sum(1, keepdims=True) / X.max(0)] * 3)


@pytest.mark.parametrize("place", [identity, jnp.asarray, pmap(identity), pmap(pmap(identity))])
def test_they_are_reshapes(place):
    assert_close(flatten_axes({"x": place(X)}), {"x": X.reshape(8, 3)})
    assert_close(flatten_axes(place(X), 3), X.ravel())
    assert_close(unflatten_axes(flatten_axes(place(X)), (-1, 2)), X.reshape(4, 2, 3))


def test_rows_in_place_stay_on_their_devices():
    order = [7, 6, 5, 4, 3, 2, 1, 0]
    flat = pmap(identity, devices=devices(*order))(X.reshape(8, 3))
    with jax.transfer_guard("disallow_explicit"):
        grid = unflatten_axes(flat, (2, 2, 2))
        again = flatten_axes(grid, 3)
    assert device_ids(grid) == device_ids(again) == order
    assert grid.addressable_shards[0].data.shape == (1, 1, 1, 3)
    assert_close(again, X.reshape(8, 3))


def test_groups_follow_the_axes_in_the_order_given():
    assert axis_index_groups((2, 3), 0) == [[0, 3], [1, 4], [2, 5]]
    assert axis_index_groups((2, 3), -1) == [[0, 1, 2], [3, 4, 5]]
    assert axis_index_groups((2, 2, 2), (2, 0)) == [[0, 4, 1, 5], [2, 6, 3, 7]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flatten_axes([ramp(4)]), r"tree\[0\].*fewer than the 2 axes"),
        (lambda: flatten_axes(X, 0), "at least 1"),
        (lambda: unflatten_axes(ramp(8), (3, 2)), r"8 rows cannot be split into \(3, 2\)"),
        (lambda: unflatten_axes(ramp(8), (-1, -1)), "positive"),
        (lambda: axis_index_groups((2, 4), 2), "positions"),
    ],
)
def test_bad_sizes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
