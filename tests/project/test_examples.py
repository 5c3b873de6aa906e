import re
import shutil

import pytest

from pmap_compat._jax import VERSION
from tests.support import ROOT, needs_our_engine, run_python

LEGACY = ROOT / "examples/legacy_classifier.py"
# What JAX 0.7.2 prints for it. The `differential` nox session compares with a live run too.
PRINTED = [8, 0, 1.057, 100, 0.307, 200, 0.188, 300, 0.123, 0.989]


def numbers(done):
    lines = [line for line in done.stdout.splitlines() if "Gloo" not in line and "peer" not in line]
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", "\n".join(lines))]


def test_the_legacy_classifier_runs_unedited():
    done = run_python("-m", "pmap_compat", "run", "--cpu-devices", 8, LEGACY, devices=1)
    assert numbers(done) == pytest.approx(PRINTED, abs=0.002)


@pytest.mark.skipif(VERSION < (0, 10), reason="this JAX still has device_put_replicated")
def test_it_fails_on_stock_jax_until_it_is_fixed(tmp_path):
    script = shutil.copy(LEGACY, tmp_path)
    assert "device_put_replicated" in run_python(script, check=False).stderr
    run_python("-m", "pmap_compat", "check", "--fix", script, check=False)
    assert numbers(run_python(script)) == pytest.approx(PRINTED, abs=0.002)


def test_the_swapped_classifier_trains_alike():
    assert numbers(run_python("examples/classifier.py")) == pytest.approx(PRINTED, abs=0.002)


@needs_our_engine
def test_the_chains_give_one_posterior_on_1_device_and_on_8():
    one, eight = (numbers(run_python("examples/mcmc_chains.py", devices=n)) for n in (1, 8))
    assert (one[:2], eight[:2]) == ([256, 1], [256, 8])
    assert one[2:] == pytest.approx(eight[2:], abs=0.002)


@needs_our_engine
def test_two_processes_train_the_same_parameters_as_one():
    two = numbers(run_python("examples/two_processes.py"))
    one = numbers(run_python("examples/two_processes.py", "--processes=1", "--devices=4"))
    assert two[-3:] == pytest.approx(one[-3:], abs=1e-4)
    assert two[-3:] == pytest.approx([2, -3, 0.5], abs=0.01)
