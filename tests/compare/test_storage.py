"""The file format, and the folder that holds the files."""

import dataclasses
import errno
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from pmap_compat._tools.compare import container
from pmap_compat._tools.compare.comparison import compare, part_for
from pmap_compat._tools.compare.folder import PROGRAM, Folder
from pmap_compat._tools.compare.model import BaselineError, Tolerance
from pmap_compat._tools.compare.task import Task
from tests.compare.version_1 import program
from tests.compare.watching import watch

SAMPLE = Path(program.__file__).with_name("program.0.baseline")


@pytest.fixture(scope="module")
def sample():
    return container.read(SAMPLE)


def as_process(recording, process, count):
    return dataclasses.replace(
        recording,
        process_count=count,
        totals={(process, name): total for (_, name), total in recording.totals.items()},
        calls=[dataclasses.replace(call, process=process) for call in recording.calls],
    )


@pytest.mark.skipif(jax.device_count() < 2, reason="the sample has two rows")
def test_the_version_1_sample_agrees_with_a_run_of_today(sample):
    run = watch(program.main, Task(sample.limits))
    comparison = compare(sample, run, Tolerance(0, 0))
    assert comparison.agrees and comparison.compared == 3
    # Equal digests settle a comparison, so the block sums have to be checked apart.
    old, new = (recording.calls[2].outputs[1].array.summary.blocks for recording in (sample, run))
    np.testing.assert_allclose(np.frombuffer(new), np.frombuffer(old), rtol=1e-12)


def test_a_recording_survives_a_round_trip(sample, tmp_path):
    assert container.read(Folder(tmp_path / "new" / "deep").save(PROGRAM, sample)) == sample


def test_size_is_bounded_on_a_long_run_with_large_arrays(tmp_path):
    def train():
        step, state = jax.pmap(lambda x: x + 1), np.zeros((1, 1_000_000), np.float32)
        for _ in range(100):
            state = step(state)

    assert Folder(tmp_path).save(PROGRAM, watch(train)).stat().st_size < 150_000


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1], "truncated or altered"),
        (lambda data: data + b"\n", "truncated or altered"),
        (lambda data: data.replace(b'"step"', b'"stop"'), "truncated or altered"),
        (lambda data: data.replace(b"baseline 1", b"baseline 3", 1), "version 3.*Upgrade"),
        (lambda data: data.replace(b"\n", b"\r\n"), "line ends were converted"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"\xef\xbb\xbf" + data, "does not begin as a baseline"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(damage, message, tmp_path):
    path = tmp_path / SAMPLE.name
    path.write_bytes(damage(SAMPLE.read_bytes()))
    with pytest.raises(BaselineError, match=f"{SAMPLE.name}.*{message}"):
        Folder(tmp_path).load(PROGRAM)


@pytest.mark.parametrize(
    ("failure", "seen"),
    [(OSError(errno.ENOSPC, "No space"), BaselineError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_earlier_baseline(failure, seen, sample, tmp_path, monkeypatch):
    def fail(descriptor):
        raise failure

    path = Folder(tmp_path).save(PROGRAM, sample)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(seen):
        Folder(tmp_path).save(PROGRAM, dataclasses.replace(sample, label="newer"))
    assert list(tmp_path.iterdir()) == [path]
    assert container.read(path) == sample


def test_only_a_baseline_or_an_empty_place_may_be_written(sample, tmp_path):
    (tmp_path / ".gitkeep").touch()
    Folder(tmp_path).check_writable()
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(BaselineError, match=r"not a baseline.*thesis\.tex"):
        Folder(tmp_path).check_writable()
    with pytest.raises(BaselineError, match="Not a directory"):
        Folder(tmp_path / "thesis.tex").check_writable()


def test_hosts_share_a_folder_and_each_answers_for_its_own_part(sample, tmp_path):
    folder = Folder(tmp_path)
    for process in range(2):
        folder.save(PROGRAM, as_process(sample, process, 2))
    parts = folder.load(PROGRAM)
    for run, agrees in [((1, 2), True), ((0, 1), False), ((2, 3), False)]:
        run = as_process(sample, *run)
        assert compare(part_for(parts, run), run, Tolerance()).agrees == agrees

    folder.save(PROGRAM, sample)
    assert folder.load(PROGRAM) == [sample]
