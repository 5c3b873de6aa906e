import functools

import jax
import pytest

import pmap_compat
from pmap_compat import pmap
from tests.support import identity, ramp

HELPERS = {
    name: getattr(pmap_compat, name)
    for name in (
        "replicate",
        "unreplicate",
        "shard",
        "unshard",
        "flatten_axes",
        "to_global",
        "to_host_local",
    )
} | {"unflatten_axes": functools.partial(pmap_compat.unflatten_axes, sizes=(2, 4))}


@pytest.mark.parametrize("name", HELPERS)
@pytest.mark.parametrize("keys", [False, True])
def test_a_helper_names_a_leaf_that_was_donated(name, keys):
    value = jax.random.split(jax.random.key(0), (8, 2)) if keys else ramp(8, 2)
    state = pmap(identity)({"a": ramp(8, 2), "b": value})
    pmap(identity, donate_argnums=0)(state["b"])
    with pytest.raises(RuntimeError, match=rf"{name}: tree\['b'\] .* deleted or donated"):
        HELPERS[name](state)
