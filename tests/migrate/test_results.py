"""A call of the edited program is held against the original's, on the same inputs."""

import threading
import types

import jax.numpy as jnp
import numpy as np
import pytest

from pmap_compat._observers import Map
from pmap_compat._tools.migrate.proof import prove
from pmap_compat._tools.migrate.results import MovedCall, Results
from pmap_compat._tools.migrate.runner import _read
from pmap_compat._tools.trace.spool import Journal, Spool

X = jnp.float32([0.1, 0.7, 1.3])


def results(spool, original=None):
    journal = Journal(spool)
    process = types.SimpleNamespace(
        settings={"original": original, "calls": 3},
        flow=original is None,
        lock=threading.Lock(),
        journal=lambda: journal,
        add=lambda kind, *fields: journal.add([kind, [0], *fields]),
    )
    return Results(process)


def magnified_rounding(x):
    """As Adam does to a gradient that is truly zero."""
    return jnp.sign(x - X)


def take_both(folder, original, step, x=X):
    """What the edited program goes on with, and the proof."""
    first, second = (Spool(folder / name) for name in ("first", "second"))
    for spool in (first, second):
        spool.folder.mkdir()
        (spool.folder / "intact").touch()
    results(first).take("step", 1, None, original)
    call = MovedCall(Map(step, {}, ("", 0)), step, ((x,), {}))
    got = results(second, str(first.folder)).take("step", 1, call, step(x))
    return got, prove(_read(first, (None, None)), _read(second, (None, None)))


@pytest.mark.parametrize(
    ("step", "error", "agrees"),
    [
        (jnp.cos, 1e-6, True),
        (jnp.cos, 1e-2, False),
        (magnified_rounding, 1.0, True),
        (magnified_rounding, 9.0, False),
        (lambda x: x + 1e-5, 5e-6, False),  # a small step, as under warm-up
        (lambda x: jnp.float32([1000, 0.001, 0]), jnp.float32([0, 0.008, 0]), False),
    ],
)
def test_the_program_goes_on_from_the_original_only_after_rounding(step, error, agrees, tmp_path):
    original = step(X) + error
    got, proof = take_both(tmp_path, jnp.stack([original] * 4), step)
    np.testing.assert_array_equal(got, original if agrees else step(X))
    assert (proof.problem is None) == agrees
    assert not agrees or proof.noisy_calls == (step is magnified_rounding)


@pytest.mark.parametrize(("rows", "problem"), [(slice(None), "at [501]"), (3, "rows differ")])
def test_an_element_outside_the_sample_counts(rows, problem, tmp_path):
    x = jnp.linspace(0, 1, 1000)
    original = jnp.stack([jnp.cos(x)] * 4).at[rows, 501].add(0.1)
    assert problem in take_both(tmp_path, original, jnp.cos, x)[1].problem
