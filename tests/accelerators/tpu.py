"""Compile the programs for a TPU v5e slice that is not there. `nox -s tpu` runs this file.

libtpu may look for a cloud metadata server, so this refuses to run where there is a network.
"""

import collections
import re
from pathlib import Path

import pytest

from tests.accelerators.programs import PROGRAMS

COLLECTIVE = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


@pytest.fixture(scope="module")
def devices(tmp_path_factory):
    assert Path("/proc/self/net/route").read_text().splitlines()[1:] == [], "use `unshare -n`"
    settings = {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_LOG_DIR": str(tmp_path_factory.mktemp("logs")),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        from jax.experimental import topologies

        yield topologies.get_topology_desc(
            "v5e:2x4", "tpu", chips_per_host_bounds=(2, 4, 1)
        ).devices


def summary(function, args):
    compiled = function.lower(*args).compile()
    use = compiled.memory_analysis()
    peak = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
    collectives = collections.Counter(re.findall(COLLECTIVE, compiled.as_text()))
    return dict(collectives), use.alias_size_in_bytes, peak - use.alias_size_in_bytes


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_has_the_collectives_donation_and_memory_of_its_twin(name, devices):
    pair = PROGRAMS[name](devices)
    (*ours, our_peak), (*by_hand, their_peak) = (summary(f, pair.args) for f in pair[:2])
    print(f"\n{name}: {ours[0]}, {ours[1]} bytes donated, memory {our_peak / their_peak:.2f} x")
    assert ours == by_hand and ours[0]
    assert our_peak <= 1.05 * their_peak
