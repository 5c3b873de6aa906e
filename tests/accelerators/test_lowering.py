"""The programs lower for accelerators, to the collectives and donations of their twins."""

import collections
import re

import jax
import pytest

from pmap_compat._jax import extras
from tests.accelerators.programs import PROGRAMS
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
