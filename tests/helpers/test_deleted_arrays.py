import jax
import pytest

import pmap_compat
from pmap_compat import pmap
from tests.support import identity, ramp

HELPERS = [
    *("replicate", "unreplicate", "shard", "unshard", "flatten_axes", "unflatten_axes"),
    *("to_global", "to_host_local"),
]


@pytest.mark.parametrize("name", HELPERS)
@pytest.mark.parametrize("keys", [False, True])
def test_a_helper_names_a_leaf_that_was_donated(name, keys):
    value = jax.random.split(jax.random.key(0), (8, 2)) if keys else ramp(8, 2)
    state = pmap(identity)({"a": ramp(8, 2), "b": value})
    pmap(identity, donate_argnums=0)(state["b"])
    with pytest.raises(RuntimeError, match=rf"{name}: tree\['b'\] .* deleted or donated"):
        getattr(pmap_compat, name)(state, *[(2, 4)] * (name == "unflatten_axes"))
