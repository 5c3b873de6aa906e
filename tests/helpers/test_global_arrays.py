"""On one process. tests/processes has the same on several."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from pmap_compat import pmap, sharding, to_global, to_host_local
from tests.support import (
    assert_close,
    device_ids,
    identity,
    needs_our_engine,
    needs_real_devices,
    pointers,
    ramp,
)

X = ramp(8, 2)


def test_the_two_shardings_work_wherever_jax_takes_one():
    rows = jax.device_put(X, sharding.FIRST_DIM)
    assert device_ids(rows) == list(range(8)) and rows.addressable_shards[0].data.shape == (1, 2)
    total = jax.jit(jnp.sum, in_shardings=sharding.FIRST_DIM, out_shardings=sharding.REPLICATED)(
        rows
    )
    assert total == X.sum() and total.sharding.is_fully_replicated


def test_they_exist_on_any_mesh():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("a", "b"))
    assert sharding.first_dim(mesh).spec == PartitionSpec(("a", "b"))
    assert sharding.replicated(mesh).mesh == mesh
    assert_close(to_host_local(to_global(X, mesh=mesh)), X)


def test_device_put_takes_trees_of_values_and_of_shardings():
    tree = {"batch": [X, jax.random.split(jax.random.key(0), 8)], "rate": 0.1}
    got = sharding.device_put(tree, {"batch": sharding.FIRST_DIM, "rate": sharding.REPLICATED})
    assert not got["batch"][1].sharding.is_fully_replicated
    assert got["rate"].weak_type and len(got["rate"].devices()) == 8
    assert_close(got["batch"][0], X)


@needs_our_engine
@needs_real_devices
def test_conversions_share_buffers():
    rows = pmap(identity)(X)
    whole = to_global(rows)
    back = to_host_local(whole)
    assert (whole.sharding, back.sharding) == (sharding.FIRST_DIM, rows.sharding)
    assert pointers(rows) == pointers(whole) == pointers(back)


@pytest.mark.parametrize("axis", [0, -1, None])
@pytest.mark.parametrize("place", [identity, jnp.asarray, pmap(identity)])
def test_there_and_back_along_any_axis(axis, place):
    x = ramp(8, 16)
    whole = to_global({"x": place(x)}, axis)
    assert whole["x"].sharding.shard_shape(x.shape) == {0: (1, 16), -1: (8, 2), None: (8, 16)}[axis]
    assert_close(to_host_local(whole, axis), {"x": x})


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: to_global([ramp(6)]), ValueError, r"tree\[0\].*6 rows.*8 local devices"),
        (lambda: to_global(X, mesh="x"), TypeError, "Mesh"),
        (lambda: sharding.device_put(1.0, sharding.FIRST_DIM), ValueError, "too few axes"),
        (lambda: sharding.device_put(X, None), TypeError, "Sharding"),
    ],
)
def test_bad_input_is_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
