import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pmap_compat import pmap
from tests.support import assert_close, plus_total, ramp

X = ramp(4, 4) ** 2
GROUPS = [[2, 0], [1, 3]]
IN_GROUP = X[[[2, 0], [1, 3], [2, 0], [1, 3]]]

CASES = {
    "psum": (lambda x: lax.psum(x, "i"), np.tile(X.sum(0), (4, 1))),
    "pmean": (lambda x: lax.pmean(x, "i"), np.tile(X.mean(0), (4, 1))),
    "pmax": (lambda x: lax.pmax(x, "i"), np.tile(X.max(0), (4, 1))),
    "pmin": (lambda x: lax.pmin(x, "i"), np.tile(X.min(0), (4, 1))),
    "all_gather": (lambda x: lax.all_gather(x, "i", axis=1), np.stack([X.T] * 4)),
    "psum_scatter": (lambda x: lax.psum_scatter(x, "i"), X.sum(0)),
    "all_to_all": (lambda x: lax.all_to_all(x, "i", 0, 0), X.T),
    "ppermute": (
        lambda x: lax.ppermute(x, "i", [(0, 1), (3, 0)]),
        X[[3, 0, 0, 0]] * [[1], [1], [0], [0]],
    ),
    "axis_index": (lambda x: lax.axis_index("i"), np.arange(4)),
    "static size": (lambda x: jnp.ones(lax.psum(1, "i")), np.ones((4, 4))),
    "psum in groups": (lambda x: lax.psum(x, "i", axis_index_groups=GROUPS), IN_GROUP.sum(1)),
    "gather in groups": (lambda x: lax.all_gather(x, "i", axis_index_groups=GROUPS), IN_GROUP),
    "positional axis": (lambda x: lax.psum(x, ("i", 0)), np.full(4, X.sum())),
    "in a jit": (jax.jit(plus_total), X + X.sum(0)),
    "in a checkpoint": (jax.checkpoint(plus_total), X + X.sum(0)),
    "in a scan": (lambda x: lax.map(plus_total, x), X + X.sum(0)),
    "in a cond": (lambda x: lax.cond(lax.psum(x[0], "i") > 0, plus_total, abs, x), X + X.sum(0)),
    "in a while": (
        lambda x: lax.while_loop(lambda v: lax.psum(v[0], "i") < 1000, lambda v: v * 2, x),
        X * 4,
    ),
    "in a solve": (
        lambda x: jax.scipy.sparse.linalg.cg(
            lambda v: v * lax.psum(x[0] * 0 + 1, "i"), x, maxiter=1
        )[0],
        X / 4,
    ),
    "shadowed by vmap": (jax.vmap(plus_total, axis_name="i"), X + X.sum(1, keepdims=True)),
    "divergent loop": (
        lambda x: lax.fori_loop(0, lax.axis_index("i"), lambda _, v: v * 2, x),
        X * 2.0 ** np.arange(4)[:, None],
    ),
}


@pytest.mark.parametrize(("function", "wanted"), CASES.values(), ids=CASES)
def test_collective(function, wanted):
    assert_close(pmap(function, "i")(X), wanted)


def test_a_callback_runs_once_per_row():
    seen = []
    f = pmap(lambda x: jax.debug.callback(lambda v: seen.append(float(v)), x))
    f(ramp(3)), f(ramp(3))
    jax.effects_barrier()
    assert sorted(seen) == [1, 1, 2, 2, 3, 3]


def test_a_pure_callback_works_on_another_pmaps_output():
    doubled = pmap(lambda x: jax.pure_callback(lambda v: np.asarray(v) * 2, x, x), "a")
    assert_close(doubled(pmap(jnp.negative, "b")(X)), -2 * X)


def test_a_long_body_reduces_a_mixed_tree_leaf_by_leaf():
    """Long enough that the small reductions are combined."""
    tree = [ramp(4), ramp(4, 2, 3), ramp(4, 2, dtype=np.int32), ramp(4, 9000), ramp(4, 0), X]

    def body(leaves):
        for _ in range(90):
            leaves = [leaf + 1 for leaf in leaves]
        once = lax.psum(leaves, "i")
        return once, lax.psum(once, "i"), lax.pmax(leaves, "i")

    once, twice, most = pmap(body, "i", out_axes=None)(tree)
    assert [leaf.dtype for leaf in once] == [leaf.dtype for leaf in tree]
    assert_close(once, [(leaf + 90).sum(0) for leaf in tree])
    assert_close(twice, [4 * (leaf + 90).sum(0) for leaf in tree])
    assert_close(most, [(leaf + 90).max(0) for leaf in tree])
