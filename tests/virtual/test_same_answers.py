"""On fewer devices, a program gives what it gives on 8 real ones."""

import functools
import json

import pytest

from tests.support import needs_our_engine, run_python
from tests.virtual import cases

pytestmark = [needs_our_engine, pytest.mark.usefixtures("installed")]
EXAMPLE = "examples/eight_devices.py"
PRINTED = "devices: 8  loss: 0.4733\n"  # by JAX 0.7.2 on 8 CPU devices


@functools.cache
def answers_on(real_devices):
    return json.loads(run_python("-m", cases.__name__, devices=real_devices).stdout)


def flat(answer):
    if isinstance(answer, dict):
        return flat([list(item) for item in answer.items()])
    if isinstance(answer, list):
        return [len(answer), *(leaf for part in answer for leaf in flat(part))]
    return [answer]


def test_every_case_agrees_on_one_device_and_on_three():
    """One test, so that pytest-xdist starts each of the two programs once."""
    for name in cases.CASES:
        wanted = [
            pytest.approx(leaf, rel=2e-5, abs=1e-6) if isinstance(leaf, float) else leaf
            for leaf in flat(cases.answer(name))
        ]
        for real_devices in (1, 3):
            assert flat(answers_on(real_devices)[name]) == wanted, (name, real_devices)


def test_a_baseline_from_eight_devices_agrees_on_one(tmp_path):
    command, program = ("-m", "pmap_compat"), (tmp_path / "baseline", EXAMPLE)
    assert run_python(*command, "record", *program).stdout == PRINTED
    compared = run_python(*command, "compare", "--virtual-devices", 8, *program, devices=1)
    assert compared.stdout.startswith(PRINTED)
