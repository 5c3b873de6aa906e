import pytest

from tests.processes import cluster, scenarios
from tests.support import needs_our_engine

pytestmark = needs_our_engine


def test_two_processes_of_two_devices():
    check(scenarios.NAMES, processes=2, devices=2)


def test_four_processes_of_one_device():
    names = [
        "collectives_span_the_processes",
        "transformations_see_the_global_axis",
        "conversions_share_buffers",
    ]
    check(names, processes=4, devices=1)


def check(names, **size):
    for status, output in cluster.launch(scenarios.__name__, *names, **size):
        assert [name for name in names if f"passed {name}\n" not in output] == [], output
        assert status == 0, output


def test_a_second_run_with_the_persistent_cache(tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for _ in range(2):
        first, other = cluster.launch("tests.processes.persistent_cache", seconds=90, env=cache)
        assert first.status == other.status == 0, first.output + other.output
    assert "found the map" in first.output
    # Before JAX 0.12.2, CPU processes do not even share the entry of a jit over all devices.
    assert ("found the map" in other.output) == ("found the jit" in other.output)


@pytest.mark.parametrize("how", ["raises", "killed"])
def test_when_one_process_fails_the_other_ends_with_an_error(how):
    survivor, failed = cluster.launch("tests.processes.failing", how, seconds=90)
    assert survivor.status not in (0, None) and failed.status not in (0, None), survivor.output
    assert "result [" not in survivor.output
    assert ("maps 3 rows" in failed.output) == (how == "raises")
