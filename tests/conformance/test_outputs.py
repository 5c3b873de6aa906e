"""What outputs did afterwards, which `install()` restores."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.support import (
    assert_close,
    device_ids,
    devices,
    identity,
    is_on,
    needs_our_engine,
    on_mesh,
    plus_total,
    ramp,
)

pytestmark = [
    pytest.mark.usefixtures("installed"),
    pytest.mark.filterwarnings("ignore:The jitted function .* includes a pmap"),
]
X = ramp(4, 3)


def output(x=X, **options):
    return jax.pmap(identity, **options)(x)


@pytest.mark.parametrize("index", [2, (2, slice(None)), slice(2, 3)], ids=str)
def test_a_row_is_an_uncommitted_array_on_its_device(index):
    for _ in range(2):
        y = output()
        with jax.transfer_guard("disallow"):
            row = y[index]
        assert is_on(row, [2]) and not row.committed
        assert_close(row, X[index])


@pytest.mark.parametrize(
    "index", [-1, (1, 2), slice(1, 3), (slice(None), 0), None, np.array([3, 0])], ids=str
)
def test_any_other_index_works_as_in_numpy(index):
    assert_close(output()[index], X[index])


def test_rows_are_read_bit_for_bit():
    x = np.float32([-0.0, np.nan, 1e-40, np.inf])
    y = output(x)
    assert b"".join(np.asarray(row).tobytes() for row in y) == x.tobytes()
    assert all(is_on(row, [i]) for i, row in enumerate(y))


def test_a_row_survives_the_donation_of_its_array():
    y = output()
    rows = y[0], y[1]
    jax.pmap(jnp.negative, donate_argnums=0)(y)
    assert y.is_deleted()
    assert_close(rows, (X[0], X[1]))


@needs_our_engine
def test_rows_that_share_one_device_are_read_alike():
    def checked(x):
        checkify.check(x[0] != 7, "a seven")
        return x, jax.random.key(x[0].astype(int))

    f = jax.pmap(checkify.checkify(checked), devices=devices(0), oversubscribe=True)
    error, (y, keys) = f(X)
    assert_close((y[0], y[-1], y[2:3], list(y)), (X[0], X[-1], X[2:3], list(X)))
    assert keys[2] == jax.random.key(7)
    assert "a seven" in error.get()


def test_a_key_is_read_like_any_row():
    keys = jax.random.split(jax.random.key(0), 4)
    assert_close(jax.random.key_data(output(keys)[3]), jax.random.key_data(keys)[3])


OTHERS = {
    "committed": lambda: jax.device_put(X, devices(7)[0]),
    "other devices": lambda: output(devices=devices(4, 5, 6, 7)),
    "reversed": lambda: output(devices=devices(3, 2, 1, 0)),
    "a mesh of the same size": lambda: on_mesh(X, (3, 2, 1, 0), "x"),
    "a replicated mesh": lambda: on_mesh(X, range(4)),
    "a larger mesh": lambda: on_mesh(X, range(8)),
}


@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
def test_outputs_mix_with_any_array_on_every_call(other):
    for scale in (1, 2, 3):
        assert_close(output(scale * X) - 10 * other(), (scale - 10) * X)


def test_a_jit_with_its_own_shardings_reshards_an_output_on_every_call():
    columns = NamedSharding(Mesh(np.array(devices(0, 1, 2, 3)), ("x",)), PartitionSpec(None, "x"))
    f = jax.jit(jnp.negative, in_shardings=columns)
    for scale in (1, 2, 3):
        assert_close(f(output(scale * ramp(4, 4))), -scale * ramp(4, 4))


def test_an_operation_gives_an_uncommitted_array_on_the_default_device():
    got = output() + 1
    assert (device_ids(got), got.committed) == ([0], False)


def test_an_unmapped_result_is_its_first_row_to_later_operations():
    assert_close(output(out_axes=None) + output(0 * X), np.stack([X[0]] * 4))


@pytest.mark.parametrize("duplicate", [jnp.copy, copy.deepcopy, jnp.array])
def test_a_copy_keeps_its_placement_and_has_its_own_buffers(duplicate):
    y = output()
    twin = duplicate(y)
    y.delete()
    assert device_ids(twin) == [0, 1, 2, 3]
    assert_close(twin, X)


def test_a_pickled_output_can_be_mapped_again():
    assert_close(output(pickle.loads(pickle.dumps(output()))), X)


@pytest.mark.parametrize("rows", [1, 4])
def test_the_sharding_is_a_pmap_sharding(rows):
    sharding = output(ramp(rows, 3)).sharding
    assert isinstance(sharding, jax.sharding.PmapSharding)
    assert sharding == jax.sharding.PmapSharding.default((rows, 3))
    assert list(sharding.devices) == devices(*range(rows))
    assert not sharding.is_fully_replicated
    assert not isinstance(on_mesh(X, range(4), "x").sharding, jax.sharding.PmapSharding)


@pytest.mark.filterwarnings("ignore:pmap. .* runs on 1 device")
def test_a_jit_with_a_committed_argument_may_hold_a_pmap():
    got = jax.jit(jax.pmap(plus_total, "i"))(jax.device_put(X, devices(0)[0]))
    assert_close(got, X + X.sum(0))
