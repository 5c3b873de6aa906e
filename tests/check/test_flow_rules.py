"""The rules that follow values. A line that must be reported ends in `#!`; no other may be."""

import pytest

from tests.check.helpers import assert_finds_marked, findings

IMPORTS = """\
import jax, pmap_compat, numpy as np, jax.numpy as jnp
from functools import partial
from jax.experimental import multihost_utils as mu
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
import equinox as eqx
from flax import nnx
mapper = jax.pmap
"""
NESTED = [
    "jax.pmap(jax.pmap(f, 'j'), 'i') #!",
    "g = jax.pmap(f)\npmap_compat.pmap(jax.vmap(g)) #!",
    "@partial(jax.pmap, axis_name='i') #!\n@partial(jax.pmap, axis_name='j')\ndef f(x): ...",
    "@jax.pmap\ndef f(x):\n  return jax.pmap(g)(x) #!",
    "@jax.pmap\ndef g(x): ...\ndef h(x): return g(x) #!\njax.pmap(lambda x: h(x))",
    "p = partial(jax.pmap, axis_name='i')\np(p(f)) #!",
    "jax.pmap(f)(jax.pmap(g)(x))\njax.pmap(jax.vmap(f))\njax.vmap(jax.pmap(f))",
    "def f(x): return f(x)\nf = jax.pmap(f)",
    "pmap_compat.pmap(pmap_compat.pmap(f))",
    "eqx.filter_pmap(nnx.pmap(f)) #!",
    "def f(x): ...\nfor n in y:\n  g = jax.pmap(f)",
    "def f(x): ...\nif a:\n  f = jax.pmap(f)\nelse:\n  f = jax.pmap(f, 'i')",
    "class A:\n  def __init__(self):\n    self.f = jax.pmap(self.f)\n  def f(self, x): ...",
]
LOWERED = [
    "jax.pmap(f).lower(x).compile() #!",
    "@jax.pmap\ndef f(x): ...\nlowered = f.trace(x).lower()\nlowered.compile() #!",
    "jax.pmap(f).lower(x).as_text()\njax.jit(f).lower(x).compile()\nre.compile(s.lower())",
    "pmap_compat.pmap(f).lower(x).compile()",
]
MESH = "mesh = Mesh(np.array(jax.devices()), ('x',))\n"
MANUAL_SHARDING = [
    MESH + "NamedSharding(mesh, P()) #!\nNamedSharding(mesh, P('x')) #!",
    "jax.NamedSharding(jax.make_mesh((jax.device_count(),), ('x',)), jax.P('x')) #!",
    "s = NamedSharding(m, P('x'))\njax.device_put(jnp.stack([x] * len(devices)), s) #!",
    "s = NamedSharding(m, P('x'))\njax.device_put(jnp.stack([x] * batch), s)",
    MESH + "NamedSharding(mesh, P('x'))\njax.shard_map(f, mesh=mesh)",
    MESH + "NamedSharding(mesh, P())\nNamedSharding(mesh, P(None, 'x'))",
    "NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 4), ('x', 'y')), P('x'))",
    "NamedSharding(Mesh(jax.devices()[:2], 'x'), P('x'))",
]
STITCH = "jax.make_array_from_single_device_arrays(shape, sharding, parts)"
STITCHING = [
    MESH + "mu.host_local_array_to_global_array(x, mesh, P('x')) #!",
    MESH + "mu.global_array_to_host_local_array(x, mesh, P()) #!",
    "mu.host_local_array_to_global_array(x, their_mesh, P('x'))",
    f"parts = [jax.device_put(r, d) for r, d in zip(rows, jax.local_devices())]\n{STITCH} #!",
    f"parts = [jax.device_put(x[i], d) for d, i in index_map.items()]\n{STITCH}",
    f"parts = [jax.device_put(x, d) for d in jax.local_devices()]\n{STITCH}",
    "np.concatenate([np.asarray(s.data) for s in x.addressable_shards]) #!",
    "np.concatenate([s.data for s in x.addressable_shards], axis=1)",
    "np.concatenate([s.data for s in records])",
]
CASES = {
    "PM006": NESTED,
    "PM008": LOWERED,
    "PM009": MANUAL_SHARDING,
    "PM010": STITCHING,
}


@pytest.mark.parametrize("code, source", [(c, s) for c, cases in CASES.items() for s in cases])
def test_rule(code, source):
    assert_finds_marked(code, IMPORTS + source)


@pytest.mark.parametrize(
    "chain",
    [
        "".join(f"x{n + 1} = x{n}\n" for n in range(2000)) + "x2000.lower(x).compile()",
        "x0" + ".a" * 900 + ".lower(x).compile()",
        "def f(x): return g(x)\ndef g(x): return f(x)\na = b\nb = a\nf(a).lower(x).compile()",
    ],
    ids=["variables", "attributes", "cycles"],
)
def test_endless_chains_are_given_up(chain):
    assert_finds_marked("PM008", f"{IMPORTS}x0 = jax.pmap(h)\n{chain}")


@pytest.mark.parametrize("source", [MANUAL_SHARDING[0], STITCHING[0]])
def test_a_file_without_pmap_is_left_alone(source):
    assert findings(IMPORTS.replace("jax.pmap", "jax.jit") + source) == []
