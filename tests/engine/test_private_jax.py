"""Each private name that we use exists, and the library gets by without those that are optional."""

import re

import pytest

from pmap_compat import UnsupportedJaxError, _jax
from tests.support import ROOT, needs_our_engine, run_python

pytestmark = needs_our_engine
SOURCE = "".join(path.read_text() for path in (ROOT / "pmap_compat/_jax").glob("*.py"))
ONLY_IN_SOME_RELEASES = {
    "interpreters.pxla:_dce_jaxpr.evict_weakref": (0, 11),
    "interpreters.partial_eval:lower_jaxpr2": (0, 10),
}
LOOKUP = r'(?:find|require)\(\s*"([^"]+)"\s*\)'


@pytest.mark.parametrize(
    "lookup", sorted({m[0] for m in re.finditer(f"{LOOKUP}(?: or {LOOKUP})?", SOURCE)})
)
def test_a_private_name_exists(lookup):
    paths = re.findall(LOOKUP, lookup)
    if ONLY_IN_SOME_RELEASES.get(paths[0], ()) > _jax.VERSION:
        pytest.skip("added in a later release")
    assert any(_jax.find(path) is not None for path in paths)


def test_a_missing_requirement_names_itself_when_used():
    missing = _jax.require("core:no_such_function")
    with pytest.raises(UnsupportedJaxError, match=r"jax\._src\.core\.no_such_function.*Upgrade"):
        missing()


WITHOUT_OPTIONAL_NAMES = """
import jax, numpy as np
from pmap_compat import _jax

find = _jax.find
_jax.require = find
_jax.find = lambda path: None

import pmap_compat

x = np.arange(8.0).reshape(4, 2)
f = pmap_compat.pmap(lambda w, v: w + jax.lax.psum(v, "i"), "i", donate_argnums=0)
state = pmap_compat.replicate(jax.numpy.ones(2), jax.devices()[:4])
for batch in (x, jax.device_put(x, jax.devices()[6])):
    state = f(state, batch)
row = pmap_compat.unreplicate(state, check=True)
print(row.tolist(), row.committed, pmap_compat.unshard(pmap_compat.shard(np.arange(8))).tolist())
"""


def test_public_fallbacks_give_the_same_answers():
    printed = run_python("-c", WITHOUT_OPTIONAL_NAMES).stdout
    assert printed == "[25.0, 33.0] False [0, 1, 2, 3, 4, 5, 6, 7]\n"
