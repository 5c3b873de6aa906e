import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pmap_compat import pmap, shard, unshard
from tests.support import assert_close, device_ids, devices, identity, on_mesh, ramp

PLACES = [
    identity,
    jnp.asarray,
    lambda x: on_mesh(x, range(4), "x"),
    lambda x: on_mesh(x, (7, 6), "x"),
]


@pytest.mark.parametrize("place", PLACES)
def test_a_batch_is_split_in_order_and_joined_again(place):
    x = ramp(12, 2)
    got = shard({"x": place(x)}, devices(0, 1, 2, 3))
    assert_close(got, {"x": x.reshape(4, 3, 2)})
    assert device_ids(got["x"]) == [0, 1, 2, 3]
    assert_close(unshard(pmap(identity)(got)), {"x": x})


@pytest.mark.parametrize("place", PLACES)
def test_padding_is_zeros_and_unshard_drops_it(place):
    got = shard(place(ramp(12)), pad=True)
    assert_close(got, np.pad(ramp(12), (0, 4)).reshape(8, 2))
    assert_close(unshard(got, 12), ramp(12))


def test_keys_and_traced_values():
    keys = jax.random.split(jax.random.key(0), 16)
    assert (unshard(shard(keys)) == keys).all()
    assert_close(jax.jit(lambda x: unshard(shard(x, pad=True), 11))(ramp(11)), ramp(11))


def test_the_host_buffer_may_be_reused_at_once():
    x = np.zeros((64, 64), np.float32)
    got = shard(x)
    x += 1
    assert not np.asarray(got).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shard({"x": ramp(11, 2)}), r"tree\['x'\].*11 does not divide among 8.*pad=True"),
        (lambda: shard([1.0]), "no axis 0"),
        (lambda: unshard(ramp(4)), "needs the axes"),
        (lambda: unshard(ramp(4, 2), 9), "holds 8 examples"),
    ],
)
def test_bad_sizes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
