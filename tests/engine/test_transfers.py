"""Inputs that are moved together end as they do on the plain path, which moves one at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pmap_compat import pmap
from pmap_compat._arrays.leaves import is_key
from pmap_compat._jax import extras
from tests.support import assert_close, device_ids, devices, identity, needs_our_engine, ramp

pytestmark = needs_our_engine


def rows_on(*ids, kind=AxisType.Auto):
    return NamedSharding(Mesh(np.array(devices(*ids)), ("x",), axis_types=(kind,)), P("x"))


SOURCES = {
    "reversed": rows_on(3, 2, 1, 0),
    "two swapped": rows_on(0, 2, 1, 3),
    "overlapping": rows_on(0, 1, 4, 5),
    "shifted": rows_on(1, 2, 3, 4),
    "elsewhere": rows_on(4, 5, 6, 7),
    "another mesh in place": rows_on(0, 1, 2, 3),
    "explicit mesh": rows_on(3, 2, 1, 0, kind=AxisType.Explicit),
    "explicit mesh in place": rows_on(0, 1, 2, 3, kind=AxisType.Explicit),
    "two mesh axes": NamedSharding(
        Mesh(np.array(devices(0, 1, 2, 3)).reshape(2, 2), ("a", "b")), P(("b", "a"))
    ),
    "replicated elsewhere": rows_on(4, 5, 6, 7).update(spec=P()),
}


def assorted(source):
    leaves = {
        "floats": ramp(4, 2, 3),
        "large": ramp(4, 100_000),
        "bfloat16": ramp(4, 2, dtype=jnp.bfloat16),
        "flags": ramp(4) > 2,
        "weak": jnp.full(4, 1.5),
        "empty": ramp(4, 0),
        "keys": jax.random.split(jax.random.key(0), 4),
    }
    placed = jax.device_put(leaves, source)
    transposed = jax.device_put(placed["floats"] + 1, Format(Layout((0, 2, 1)), source))
    return placed | {"transposed": transposed, "host": ramp(4), "in place": pmap(identity)(ramp(4))}


def facts(x):
    data = jax.random.key_data(x) if is_key(x) else x
    return x.dtype, data.weak_type, x.shape, device_ids(data), np.asarray(data).tobytes()


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_tree_from_elsewhere_gives_what_the_plain_path_gives(source):
    def observe():
        f, seen = pmap(lambda tree: tree, donate_argnums=0), []
        for _ in range(2):  # The second call may take the cached path.
            tree = assorted(source)
            result = f(tree)
            assert_close(result["floats"], ramp(4, 2, 3))
            assert_close(result["transposed"], ramp(4, 2, 3) + 1)
            del tree["host"], tree["weak"]  # Public JAX cannot relabel a weak array without a copy.
            left = {name: x for name, x in tree.items() if not x.is_deleted()}
            seen.append(jax.tree.map(facts, (result, left)))
        return seen

    with extras.only([]):
        plain = observe()
    assert observe() == plain


@pytest.mark.parametrize("source", ["reversed", "overlapping", "elsewhere"])
def test_a_guard_sees_inputs_that_change_devices(source):
    f, x = pmap(identity), jax.device_put(ramp(4, 2), SOURCES[source])
    f([x, x])
    with jax.transfer_guard_device_to_device("disallow"), pytest.raises(Exception, match="Disall"):
        f([x, x])
