"""A call of the edited program is held against the original's, on the same inputs."""

import threading
import types

import jax.numpy as jnp
import numpy as np
import pytest

from pmap_compat._tools.migrate.results import Results, nudged_inputs
from pmap_compat._tools.trace.spool import Journal, Spool

X = jnp.float32([0.1, 0.7, 1.3])


def results(spool, original=None):
    journal = Journal(spool)
    process = types.SimpleNamespace(
        settings={"original": original, "calls": 3},
        flow=original is None,
        lock=threading.Lock(),
        journal=lambda: journal,
        add=lambda kind, *fields: journal.add([kind, 0, *fields]),
    )
    return Results(process)


def magnified_rounding(x):
    """As Adam does to a gradient that is truly zero."""
    return jnp.sign(x - X)


@pytest.mark.parametrize(
    ("step", "error", "agrees"),
    [(jnp.sin, 1e-6, True), (jnp.sin, 1e-2, False), (magnified_rounding, 1.0, True)],
)
def test_the_program_goes_on_from_the_original_only_after_rounding(step, error, agrees, tmp_path):
    original = step(X) + error
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    results(Spool(tmp_path / "first")).take("step", 1, jnp.stack([original] * 4), None)
    second = results(Spool(tmp_path / "second"), str(tmp_path / "first"))
    got = second.take("step", 1, step(X), lambda trial: step(nudged_inputs(X, trial)))
    np.testing.assert_array_equal(got, original if agrees else step(X))
