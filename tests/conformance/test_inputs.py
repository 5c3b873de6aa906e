import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pmap_compat import pmap, replicate
from tests.support import assert_close, device_ids, devices, identity, on_mesh, plus_total, ramp

PLACES = {
    "numpy": identity,
    "float64": lambda x: x.astype(np.float64),
    "strided": np.asfortranarray,
    "uncommitted": jnp.asarray,
    "committed": lambda x: jax.device_put(x, devices(5)[0]),
    "same layout": lambda x: on_mesh(x, range(4), "x"),
    "other devices": lambda x: on_mesh(x, range(4, 8), "x"),
    "reversed": lambda x: on_mesh(x, (3, 2, 1, 0), "x"),
    "replicated": lambda x: on_mesh(x, range(4)),
    "other axis": lambda x: on_mesh(x, range(4), None, "x"),
    "fewer devices": lambda x: on_mesh(x, range(2), "x"),
    "output": pmap(identity),
    "output along axis 1": pmap(identity, in_axes=1, out_axes=1),
    "unmapped output": lambda x: pmap(lambda _, y: y, in_axes=(0, None), out_axes=None)(x, x),
    "restacked": lambda x: jnp.stack(list(pmap(identity)(x))),
    "reshaped": lambda x: pmap(identity)(x.reshape(2, 8)).reshape(4, 4),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("axis", [0, 1, None])
def test_inputs_move_from_anywhere_on_every_call(place, axis):
    f = pmap(lambda row, x: row + x, in_axes=(0, axis))
    for scale in (1, 2, 3):  # Later calls take the cached path.
        x = scale * ramp(4, 4)
        rows = np.stack([x] * 4) if axis is None else np.moveaxis(x, axis, 0)
        got = f(np.zeros(4, np.float32), place(x))
        assert_close(got, rows)
        assert device_ids(got) == [0, 1, 2, 3]


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_and_so_do_those_of_a_nest_whose_rows_each_have_several_devices(place):
    f = pmap(lambda x: pmap(jnp.negative)(x.reshape(2, 2)).ravel())
    for scale in (1, 2):
        assert_close(f(place(scale * ramp(4, 4))), -scale * ramp(4, 4))


@pytest.mark.parametrize("place", ["numpy", "uncommitted", "committed"])
def test_a_single_row_moves_to_its_device_too(place):
    f = pmap(identity, devices=devices(2))
    for scale in (1, 2):
        got = f(PLACES[place](scale * ramp(1, 3)))
        assert_close(got, scale * ramp(1, 3))
        assert device_ids(got) == [2]


def test_devices_give_the_order_of_the_rows():
    f = pmap(lambda x: lax.all_gather(x, "i"), "i", devices=devices(5, 1, 7))
    got = f(ramp(3))
    assert device_ids(got) == [5, 1, 7]
    assert_close(got, np.stack([ramp(3)] * 3))


def test_an_input_in_place_is_not_transferred():
    f = pmap(plus_total, "i")
    state = f(ramp(4))
    with jax.transfer_guard("disallow"):
        state = f(f(state))
    assert_close(state, ramp(4) + 10 + 50 + 250)


@pytest.mark.parametrize("place", ["numpy", "committed", "other devices", "output"])
def test_the_body_may_close_over_an_array_from_anywhere(place):
    table = PLACES[place](ramp(4, 4))
    f = pmap(lambda x: x + jnp.sum(table * 2, axis=1)[lax.axis_index("i")], "i")
    for _ in range(2):
        assert_close(f(ramp(2)), ramp(2) + 2 * ramp(4, 4).sum(1)[:2])


def test_placement_requests_in_the_body_leave_the_row_on_its_device():
    f = pmap(lambda x: jax.device_put(x * 2, devices(6)[0]))
    assert_close(f(ramp(4)), 2 * ramp(4))
    assert device_ids(f(ramp(4))) == [0, 1, 2, 3]


def test_replicas_of_a_host_array_move_to_other_devices():
    """On CPUs they share the host's buffer, if that happens to be aligned."""
    f = pmap(identity)
    for _ in range(16):
        assert_close(f(replicate(ramp(2), devices(6, 7))), np.stack([ramp(2)] * 2))
