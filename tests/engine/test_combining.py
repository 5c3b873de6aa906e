"""Small reductions that share one collective give what they would one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pmap_compat import pmap
from pmap_compat._map import combining
from tests.support import assert_close, needs_our_engine, ramp

pytestmark = [
    needs_our_engine,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="other backends combine them"),
]
TREE = [
    *(ramp(4), ramp(4, 2, 3), ramp(4, 0), ramp(4, 5, dtype=np.int32)),
    *(ramp(4, 10_000), -ramp(4, 3), ramp(4, dtype=np.int32)),
]


@pytest.fixture
def unlimited(monkeypatch):
    monkeypatch.setattr(combining, "limit", lambda body: 1000)


@pytest.mark.parametrize("name", ["psum", "pmax", "pmin"])
@pytest.mark.parametrize("devices", [4, 3], ids=["a device per row", "padded"])
def test_leaves_of_any_size_and_dtype_keep_their_own_results(name, devices, unlimited):
    options = {"devices": jax.devices()[:devices], "oversubscribe": True, "out_axes": None}
    got = pmap(lambda tree: getattr(lax, name)(tree, "i"), "i", **options)(TREE)
    assert [x.dtype for x in got] == [x.dtype for x in TREE]
    assert_close(got, [getattr(np, name[1:])(x, 0) for x in TREE])


def test_there_is_one_collective_per_dtype_and_one_per_large_leaf(unlimited):
    text = pmap(lambda tree: lax.psum(tree, "i"), "i").lower(TREE).as_text()
    assert text.count("stablehlo.all_reduce") == 3


def test_a_reduction_may_take_the_result_of_the_one_before(unlimited):
    def body(x, y):
        a, b = lax.psum(x, "i"), lax.psum(y, "i")
        return lax.psum(a, "i"), lax.psum(b, "i"), lax.psum(x, "i", axis_index_groups=[[0], [1]])

    x = ramp(2)
    assert_close(pmap(body, "i")(x, 10 * x), (jnp.full(2, 6), jnp.full(2, 60), x))


@pytest.mark.parametrize("operations, collectives", [(0, 20), (50, 1)])
def test_only_a_large_body_spends_compile_time_on_it(operations, collectives):
    def body(leaves):
        for _ in range(operations):
            leaves = [lax.sin(x) for x in leaves]
        return lax.psum(leaves, "i")

    text = pmap(body, "i").lower([ramp(4)] * 20).as_text()
    assert text.count("stablehlo.all_reduce") == collectives


def test_the_offsets_of_the_leaves_are_not_compiled_into_their_kernels(unlimited):
    step = pmap(lambda leaves: [x * 2 for x in lax.psum(leaves, "i")], "i")
    computations = step.lower([ramp(4, 3)] * 5).compile().as_text().split("\n\n")
    kernels = "".join(text for text in computations if text.strip().startswith("%fused"))
    assert "dynamic-slice(" in kernels
    assert "constant(9)" not in kernels


def test_a_short_budget_goes_to_whole_shapes_from_the_smallest(monkeypatch):
    monkeypatch.setattr(combining, "limit", lambda body: 24)
    leaves = [i * ramp(4, size) for i in range(20) for size in (5, 2)]
    f = pmap(lambda tree: lax.psum(tree, "i"), "i", out_axes=None)
    text = f.lower(leaves).as_text()
    assert text.count("stablehlo.all_reduce") == 21
    assert "tensor<40xf32>" in text
    assert_close(f(leaves), [x.sum(0) for x in leaves])
