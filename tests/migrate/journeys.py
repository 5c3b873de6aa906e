"""Programs leave pmap with one command, and then print what they printed on JAX 0.7.2.

The `journeys` nox session runs this. It needs Flax, and in LEGACY_PYTHON an interpreter that has
JAX 0.7.2 and Flax.
"""

import os
import re
import shutil
import sys

import numpy as np
import pytest

from tests.launch.commands import cli, execute
from tests.support import ROOT

DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}


def numbers(python, folder):
    run = execute([python, "train.py"], folder, **DEVICES)
    assert run.returncode == 0, run.stderr
    return [float(number) for number in re.findall(r"\d+\.?\d*", run.stdout)]


@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        ("examples/legacy_classifier.py", "`jit`, because"),
        ("tests/migrate/programs/flax_model.py", "Replicated: `state.step`, `state.params`"),
    ],
)
def test_a_program_keeps_the_numbers_of_the_legacy_engine(program, outcome, tmp_path):
    shutil.copy(ROOT / program, tmp_path / "train.py")
    wanted = numbers(os.environ["LEGACY_PYTHON"], tmp_path)
    result = cli(tmp_path, "migrate", "--write", "train.py", **DEVICES)
    assert result.returncode == 0 and outcome in result.stdout, result.stdout + result.stderr
    np.testing.assert_allclose(numbers(sys.executable, tmp_path), wanted, atol=2e-3)
