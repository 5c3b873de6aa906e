"""What the proof of `migrate` accepts as the same run, and what it does not."""

import collections
import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

from pmap_compat._tools.migrate.proof import has_only_nan, prove, unsteady_parts
from pmap_compat._tools.migrate.runner import Judged, Kept, Run

ROWS = np.tile(np.float32([1000, 0.5, -2]), (4, 1))


def kept(x, judged):
    return Kept(x.dtype.name, x.shape, bool((x == x[0]).all()), x, judged)


def run(printed="", results=(), saved=None, judged=None):
    calls = {(0, "step"): [{"": kept(x, judged)} for x in results]}
    return Run(None, None, True, printed=printed, calls=calls, saved=saved or {})


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ([ROWS], [ROWS * np.float32(1 + 1e-6)], None),
        ([ROWS], [ROWS[0]], None),
        ([ROWS], [ROWS[0] * 1.01], "in call 1 of step, result differs"),
        ([np.float32([[1000, 0.001]])], [np.float32([[1000, 0.009]])], "differs"),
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


@dataclasses.dataclass
class Checkpoint:
    values: object
    owner: object = None


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("array", [np.float32, np.float64, jnp.asarray, jnp.bfloat16, np.int32])
def test_every_element_of_every_pickle_in_a_file_counts(protocol, array, tmp_path):
    def saving(name, values):
        checkpoint = Checkpoint(collections.OrderedDict(a=np.float32([1]), b=array(values)))
        checkpoint.owner = checkpoint
        parts = (pickle.dumps(x, protocol) for x in ({"header"}, checkpoint))
        (tmp_path / name).write_bytes(b"".join(parts))
        return run(saved={"x": tmp_path / name})

    old = saving("old", np.array([2.0, 1000.0]))
    assert prove(old, saving("near", np.array([2 + 1e-6, 1000.0]))).files == 1
    assert "other contents" in prove(old, saving("far", np.array([3.0, 1000.0]))).problem


def test_only_what_the_original_does_not_repeat_is_left_out():
    first = run("pid 17\nloss 0.5", [ROWS])
    unsteady = unsteady_parts(first, run("pid 18\nloss 0.5", [ROWS]))
    assert prove(first, run("pid 19\nloss 0.5", [ROWS]), unsteady).problem is None
    assert "loss 0.9" in prove(first, run("pid 19\nloss 0.9", [ROWS]), unsteady).problem
    assert unsteady_parts(first, run("pid 17\nloss 0.5", [2 * ROWS])) is None


def test_a_verdict_on_the_whole_result_overrules_the_sample():
    noisy = prove(run(results=[ROWS]), run(results=[ROWS + 1], judged=Judged(needed_noise=True)))
    assert (noisy.problem, noisy.noisy_calls) == (None, 1)
    unsampled = prove(run(results=[ROWS]), run(results=[ROWS], judged=Judged("at [7]")))
    assert unsampled.problem == "in call 1 of step, result differs: at [7]"


def test_nan_alone_proves_nothing():
    assert has_only_nan([ROWS * np.nan, np.arange(3)])
    assert not has_only_nan([ROWS, ROWS * np.nan])
