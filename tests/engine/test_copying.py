"""Equations that are copied into the `shard_map` give the program that binding them would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from pmap_compat import _jax, pmap
from pmap_compat._jax import copying, tracing
from tests.support import ramp

pytestmark = pytest.mark.skipif(_jax.VERSION < (0, 10), reason="older releases bind them all")


def varied(x):
    key = jax.random.fold_in(jax.random.key(0), lax.axis_index("i"))
    with jax.named_scope("layer"), set_xla_metadata(mark="kept"):
        y = jnp.sort(x * 2 + np.arange(3.0)) @ jnp.ones((3, 3))
    with jax.threefry_partitionable(False):
        y += jax.random.normal(key, (3,))
    looped = lax.fori_loop(0, 2, lambda _, z: lax.pmean(jnp.cumsum(z), "i") - 1, y)
    return looped, lax.top_k(y, 2), 1.5


def lowered():
    return pmap(lambda x: varied(x), "i").lower(ramp(4, 3))


def test_the_program_is_the_same(monkeypatch):
    with jax.enable_checks():
        copied = lowered()
    monkeypatch.setattr(copying, "_WORKS", False)
    assert copied.as_text() == lowered().as_text()


def test_scopes_and_metadata_are_kept():
    text = lowered().as_text(debug_info=True)
    assert "layer/dot_general" in text
    assert 'mark = "kept"' in text


def test_plain_equations_are_not_bound_again(monkeypatch):
    monkeypatch.setattr(tracing, "rebind", None)
    np.testing.assert_array_equal(pmap(lambda x: -x * 2)(ramp(2)), [-2, -4])
