import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pmap_compat.testing import assert_replicated, assert_runs_agree, assert_trees_agree


def test_replicas_may_hold_nans_keys_and_any_axis():
    keys = jnp.stack([jax.random.key(7)] * 3)
    assert_replicated({"nan": np.full((3, 2), np.nan, jnp.bfloat16), "keys": keys, "none": None})
    assert_replicated([keys, np.array([[1, 1], [2, 2]])], axis=-1)
    with pytest.raises(AssertionError, match="row 1 differs"):
        assert_replicated(jax.random.split(keys[0]), axis=-1)


def test_each_leaf_that_is_not_replicated_is_named():
    tree = {"good": np.ones((3, 2)), "drift": np.array([1, 1, 1 + 1e-9]), "scalar": 1.0}
    with pytest.raises(AssertionError) as failure:
        assert_replicated(tree)
    _, drift, scalar = str(failure.value).splitlines()
    assert "tree['drift']: row 2 differs" in drift and "has no axis 0" in scalar
    assert_replicated(tree["drift"], rtol=1e-8)


def test_a_pmap_and_its_replacement_can_be_held_together():
    x = np.arange(3, dtype=np.float32)[None]
    assert_runs_agree(lambda: jax.pmap(jnp.sin)(x), lambda: np.sin(x))
    with pytest.raises(AssertionError, match=r"result\['y'\]: largest error"):
        assert_runs_agree(lambda: {"y": x}, lambda: {"y": x * 1.01})


def test_the_first_result_is_read_before_the_second_run_can_change_it():
    state = np.zeros(3)
    with pytest.raises(AssertionError, match="the runs differ"):
        assert_runs_agree(lambda: state, lambda: np.add(state, 1, out=state))


def test_every_element_of_a_large_array_counts():
    old, new = np.ones((2, 1_000_000))
    new[123_457] += 1e-4
    with pytest.raises(AssertionError, match=r"at \[123457\]"):
        assert_trees_agree(old, new)


@pytest.mark.parametrize(
    ("check", "error", "message"),
    [
        (lambda: assert_replicated({}), AssertionError, "nothing was checked"),
        (lambda: assert_replicated(["text"]), TypeError, r"tree\[0\] is a str"),
        (lambda: assert_runs_agree(dict, dict), AssertionError, "nothing was compared"),
        (lambda: assert_runs_agree(1.0, 1.0), TypeError, "use assert_trees_agree"),
        (lambda: assert_trees_agree([1, object()], [1, object()]), TypeError, "cannot be compared"),
        (lambda: assert_trees_agree(1.0, 2.0, rtol=np.nan), ValueError, "rtol must be"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(check, error, message):
    with pytest.raises(error, match=message):
        check()
