"""Small reductions that share one collective give what they would one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pmap_compat import pmap
from pmap_compat._jax.private_names import COMBINED_REDUCTIONS
from tests.support import assert_close, needs_our_engine, ramp

pytestmark = [
    needs_our_engine,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="other backends combine them"),
    pytest.mark.skipif(not COMBINED_REDUCTIONS.applies, reason="the plain path combines nothing"),
]
TREE = [
    *(ramp(4), ramp(4, 2, 3), ramp(4, 0), ramp(4, 5, dtype=np.int32)),
    *(ramp(4, 10_000), -ramp(4, 3), ramp(4, dtype=np.int32)),
]


@pytest.mark.parametrize("name", ["psum", "pmax", "pmin"])
@pytest.mark.parametrize("devices", [4, 3], ids=["a device per row", "padded"])
def test_leaves_of_any_size_and_dtype_keep_their_own_results(name, devices):
    options = {"devices": jax.devices()[:devices], "oversubscribe": True, "out_axes": None}
    got = pmap(lambda tree: getattr(lax, name)(tree, "i"), "i", **options)(TREE)
    assert [x.dtype for x in got] == [x.dtype for x in TREE]
    assert_close(got, [getattr(np, name[1:])(x, 0) for x in TREE])


def test_there_is_one_collective_per_dtype_and_one_per_large_or_empty_leaf():
    text = pmap(lambda tree: lax.psum(tree, "i"), "i").lower(TREE).as_text()
    assert text.count("stablehlo.all_reduce") == 4


def test_a_reduction_may_take_the_result_of_the_one_before():
    def body(x, y):
        a, b = lax.psum(x, "i"), lax.psum(y, "i")
        return lax.psum(a, "i"), lax.psum(b, "i"), lax.psum(x, "i", axis_index_groups=[[0], [1]])

    x = ramp(2)
    assert_close(pmap(body, "i")(x, 10 * x), (jnp.full(2, 6), jnp.full(2, 60), x))


def test_reductions_with_other_work_between_them_are_combined():
    f = pmap(lambda leaves: [jnp.sin(lax.pmean(x * 2, "i")) for x in leaves], "i", out_axes=None)
    leaves = [i * ramp(4, 2) for i in range(5)]
    assert f.lower(leaves).as_text().count("stablehlo.all_reduce") == 1
    assert_close(f(leaves), [np.sin(2 * x.mean(0)) for x in leaves])


def test_no_reduction_is_moved_past_a_write():
    def body(x):
        ref = jax.new_ref(x)
        first = lax.psum(ref[...], "i")
        ref[...] = first + 1
        return first, lax.psum(ref[...], "i")

    assert_close(pmap(body, "i", out_axes=None)(ramp(2)), (3, 8))


def test_the_offsets_of_the_leaves_are_not_compiled_into_their_kernels():
    step = pmap(lambda leaves: [x * 2 for x in lax.psum(leaves, "i")], "i")
    computations = step.lower([ramp(4, 3)] * 5).compile().as_text().split("\n\n")
    kernels = "".join(text for text in computations if text.strip().startswith("%fused"))
    assert "dynamic-slice(" in kernels
    assert "constant(9)" not in kernels
