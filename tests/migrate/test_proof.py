"""What the proof of `migrate` accepts as the same run, and what it does not."""

import pickle

import numpy as np
import pytest

from pmap_compat._tools.migrate.proof import has_only_nan, prove, unsteady_parts
from pmap_compat._tools.migrate.runs import Kept, Run

ROWS = np.tile(np.float32([1000, 0.5, -2]), (4, 1))


def run(printed="", results=(), saved=None, noise=0.0):
    calls = {(0, "step"): [{"": Kept(x.dtype.name, x.shape, noise, x)} for x in results]}
    return Run(None, None, True, printed=printed, calls=calls, saved=saved or {})


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ([ROWS], [ROWS * np.float32(1 + 1e-6)], None),
        ([ROWS], [ROWS[0]], None),
        ([ROWS], [ROWS[0] * 1.01], "in call 1 of step, result differs"),
        ([ROWS + np.float32([[0], [0], [0], [1e-6]])], [ROWS[0]], "but its rows differ"),
        ([ROWS], [ROWS[:, 0]], "float32[4], not float32[4, 3]"),
        ([ROWS], [ROWS.astype("f2")], "float16"),
        ([ROWS, ROWS], [ROWS], "step had 1 call, not 2"),
    ],
)
def test_calls(old, new, problem):
    found = prove(run(results=old), run(results=new)).problem
    assert found is None if problem is None else problem in found


@pytest.mark.parametrize(
    ("old", "new", "agrees"),
    [
        ("loss 0.124", "loss 0.125", True),
        ("loss 0.124", "loss 0.126", False),
        ("step 10000", "step 10001", False),
        ("[0.5 0.5]", "0.5", False),
        ("[ 1.   -0.25]", "[1. -0.25]", True),
        ("2024-01-02 10:11:12 ok 3.5it/s", "2024-01-02 10:11:59 ok 9.1it/s", True),
        ("device 0\ndevice 1", "device 1\ndevice 0", True),
        ("one\ntwo", "one", False),
    ],
)
def test_printed_lines(old, new, agrees):
    assert (prove(run(old), run(new)).problem is None) == agrees


def save_numpy(path, x):
    np.savez(path, x=x)


def save_pickle(path, x):
    path.write_bytes(pickle.dumps({"x": x}))


def save_text(path, x):
    path.write_text(str(x.tolist()))


@pytest.mark.parametrize("save", [save_numpy, save_pickle, save_text])
@pytest.mark.parametrize(
    ("new", "agrees"), [(ROWS * np.float32(1 + 1e-6), True), (ROWS * 1.1, False), (ROWS[0], False)]
)
def test_saved_files(save, new, agrees, tmp_path):
    name = "x.npz" if save is save_numpy else "x"
    runs = []
    for side, values in (("old", ROWS), ("new", new)):
        save(tmp_path / f"{side}.{name}", values)
        runs.append(run(saved={name: tmp_path / f"{side}.{name}"}))
    proof = prove(*runs)
    assert (proof.problem is None, proof.files) == (agrees, agrees)
    assert "saved no" in prove(runs[0], run()).problem


def test_only_what_the_original_does_not_repeat_is_left_out():
    first = run("pid 17\nloss 0.5", [ROWS])
    unsteady = unsteady_parts(first, run("pid 18\nloss 0.5", [ROWS]))
    assert prove(first, run("pid 19\nloss 0.5", [ROWS]), unsteady).problem is None
    assert "loss 0.9" in prove(first, run("pid 19\nloss 0.9", [ROWS]), unsteady).problem
    assert unsteady_parts(first, run("pid 17\nloss 0.5", [2 * ROWS])) is None


def test_measured_noise_widens_the_tolerance_that_far():
    assert prove(run(results=[ROWS]), run(results=[ROWS + 1], noise=0.5)).noisy_calls == 1
    assert prove(run(results=[ROWS]), run(results=[ROWS + 1], noise=0.5)).problem is None
    assert prove(run(results=[ROWS]), run(results=[ROWS + 9], noise=0.5)).problem


def test_nan_alone_proves_nothing():
    assert has_only_nan(run(results=[ROWS * np.nan]).calls[0, "step"])
    assert not has_only_nan(run(results=[ROWS, ROWS * np.nan]).calls[0, "step"])
