"""The programs lower for accelerators, to the collectives and donations of their twins."""

import collections
import re

import jax
import pytest

from pmap_compat import pmap
from pmap_compat._jax import extras
from tests.accelerators.programs import PROGRAMS, floats
from tests.support import needs_our_engine

pytestmark = needs_our_engine
MARKS = (
    r"stablehlo\.(?:all_\w+|collective_\w+|reduce_scatter)|jax\.buffer_donor|tf\.aliasing_output"
)


@pytest.fixture(scope="module", autouse=True)
def as_on_an_accelerator():
    with extras.only([]):  # The devices here are CPUs, on which reductions would be combined.
        yield


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_lowers_as_its_twin_does(name, platform):
    pair = PROGRAMS[name](jax.devices())
    texts = [f.trace(*pair.args).lower(lowering_platforms=(platform,)).as_text() for f in pair[:2]]
    ours, by_hand = (collections.Counter(re.findall(MARKS, text)) for text in texts)
    assert ours == by_hand and ours


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("sharing", [{}, {"rows_at_once": 1}], ids=["plain", "in turns"])
@pytest.mark.parametrize("by_sharding", [True, False], ids=["sharding", "space"])
def test_a_body_keeps_its_moves_to_host_memory_and_back(by_sharding, sharing, platform):
    first = jax.device_put(0).sharding

    def memory(kind, space):
        return first.with_memory_kind(kind) if by_sharding else space

    def body(x):
        parked = jax.device_put(x @ x, memory("pinned_host", jax.memory.Space.Host))
        return x @ jax.device_put(parked, memory("device", jax.memory.Space.Device))

    traced = pmap(body, **sharing).trace(floats(16 if sharing else 8, 4, 4))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert re.findall(r'_xla_buffer_placement = "(\w+)"', text)[:2] == ["pinned_host", "device"]
