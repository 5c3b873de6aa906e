"""Telling rounding from a fault: the advice, `--replay` and `--ignore`."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from pmap_compat._tools.compare.comparison import compare
from pmap_compat._tools.compare.model import Tolerance
from pmap_compat._tools.compare.render import comparison_json, comparison_text
from tests.compare.watching import compare_with, record_then_compare, watch

ONES = np.ones((1, 2), np.float32)


def magnify(start, offset=0.0, steps=1, x=ONES):
    step = jax.pmap(lambda x: (x - 1) * 1e3 + 1 + offset)
    x = x + np.float32(start)
    for _ in range(steps):
        x = step(x)


def test_inputs_that_agreed_only_within_tolerance_take_the_blame(tmp_path):
    comparison = record_then_compare(tmp_path, lambda: magnify(0), lambda: magnify(1e-6))
    text = comparison_text(comparison)
    assert "agreed only within tolerance (largest error 9.54e-07, in args[0])" in text
    assert "the cause lies in this pmap" not in text and "--rtol 0.0005 --atol 0.0005" in text
    assert compare(comparison.baseline, comparison.run, Tolerance(5e-4, 5e-4)).agrees
    assert not compare(comparison.baseline, comparison.run, Tolerance(2e-4, 2e-4)).agrees
    report = json.loads(comparison_json(comparison))
    assert report["passing_tolerance"] == 5e-4 and report["divergences"][0]["inputs_drifted"]


@pytest.mark.parametrize(
    ("offset", "verdict"), [(5e-5, "small enough to be rounding"), (9.0, "lies in this pmap")]
)
def test_equal_inputs_leave_the_size_of_the_error_to_decide(offset, verdict, tmp_path):
    comparison = record_then_compare(tmp_path, lambda: magnify(0), lambda: magnify(0, offset))
    assert verdict in comparison_text(comparison)
    assert (comparison.passing is None) == (offset > 1)


def test_replay_stops_drift_but_not_a_fault(tmp_path):
    def drifting():
        magnify(0, 1e-6, steps=3)

    assert not record_then_compare(tmp_path, lambda: magnify(0, steps=3), drifting).agrees
    replayed = compare_with(tmp_path, drifting, replay=True)
    assert replayed.agrees and "the code between calls" in comparison_text(replayed)
    faulty = compare_with(tmp_path, lambda: magnify(0, 0.1, steps=3), replay=True)
    assert [(entry.number, entry.inputs) for entry in faulty.divergences] == [
        (n, []) for n in (1, 2, 3)
    ]


def test_replay_says_what_the_baseline_holds_too_little_of(tmp_path):
    def program():
        magnify(0, x=np.ones((1, 70_000), np.float32))

    comparison = record_then_compare(tmp_path, program, program, replay=True)
    assert "larger --max-elements" in comparison_text(comparison)


def timed(seconds):
    def step(x):
        return x, {"time": x + seconds, "timeout": x}

    jax.pmap(step)(ONES)


@pytest.mark.parametrize(
    ("path", "agrees", "note"),
    [
        ("out[1]['time']", True, "as asked"),
        ("step:out[1][time]", True, "as asked"),
        ("*['time']", True, "as asked"),
        ("out[1]", True, "as asked"),
        ("out[0]", False, "as asked"),
        ("other:out[1]", False, "matches no value"),
        ("out[1]['ti", False, "matches no value"),
        ("out", False, "nothing was compared"),
    ],
)
def test_ignore(path, agrees, note, tmp_path):
    comparison = record_then_compare(tmp_path, lambda: timed(1), lambda: timed(2), ignore=[path])
    assert comparison.agrees == agrees and note in comparison_text(comparison)


def test_a_default_that_moved_suggests_written_for():
    def on(version, partitionable, offset):
        run = watch(lambda: magnify(0, offset))
        setup = {"jax": version, "jax_threefry_partitionable": partitionable}
        return dataclasses.replace(run, environment=setup)

    old, new = on("0.4.38", "False", 0), on("0.10.2", "True", 1)
    assert "--written-for 0.4.38" in comparison_text(compare(old, new, Tolerance()))
    text = comparison_text(compare(on("0.7.2", "True", 0), on("0.12.1", "True", 1), Tolerance()))
    assert "jax.numpy.empty gives zeros" in text and "threefry" not in text and "lists" not in text
    for comparison in (
        compare(old, new, Tolerance(), written_for="0.4.38"),
        compare(on("0.10.2", "True", 0), new, Tolerance()),
    ):
        assert "--written-for" not in comparison_text(comparison)
