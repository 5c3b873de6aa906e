"""The rules about single names. A line that must be reported ends in `#!`; no other may be."""

import pytest

from tests.check.helpers import assert_finds_marked, findings

STOCK_PMAP = [
    "import jax\njax.pmap(f) #!",
    "import jax as j\nj.pmap(f) #!",
    "import equinox as eqx\nfrom flax import nnx\neqx.filter_pmap(f) #!\nnnx.pmap(f) #!\nnnx.jit",
    "import jax.numpy\njax.pmap(f) #!",
    "from jax import pmap as p #!\np(f) #!",
    "from jax import *\npmap(f) #!",
    "import jax, functools\n@functools.partial(jax.pmap, axis_name='i') #!\ndef f(x): ...",
    "import jax\nj = jax\nj.pmap(f) #!",
    "import jax\np = jax.pmap #!\np(f)",
    "import jax\ngetattr(jax, 'pmap')(f) #!\ngetattr(jax, 'pmap', None)",
    "def f():\n  import jax\n  return jax.pmap #!\njax.pmap",
    "try:\n  import jax\nexcept ImportError:\n  jax = None\njax.pmap(f) #!",
    "import jax\ndef f(jax=jax.pmap): #!\n  return jax.pmap",
    "import jax\nclass A:\n  jax = 1\n  a = jax.pmap\n  def f(self): return jax.pmap #!",
    "import jax\nclass A:\n  a = jax.pmap #!\n  jax = 1",
    "import jax\n[jax.pmap for jax in y]\n[jax for jax in jax.pmap] #!",
    "import jax\ndef f():\n  jax = 1\n  def g():\n    global jax\n    jax.pmap #!",
    "def load():\n  global jax\n  import jax\ndef f():\n  jax.pmap #!",
    "import jax\njax.pmap #!\njax = other\njax.pmap",
    "from jax import pmap #!\ndef f(pmap): pmap(g)\ndef h():\n  pmap(g)\n  pmap = 1",
    "import jax\nf'{jax.pmap}' #!",
    "import jax\n# jax.pmap\n'jax.pmap(f)'\nself.jax.pmap\njax.nn.pmap\njax.pmap = f",
    "from toolz import pmap\nfrom .jax import pmap as q\nimport notjax as jax\njax.pmap(pmap(q))",
    "from jax import *\ndef pmap(f): ...\npmap(f)",
    "import jax\nlambda jax: jax.pmap\ndef f():\n  with a as jax: jax.pmap",
    "import jax\ndef f():\n  try: ...\n  except E as jax: jax.pmap",
    "import jax\ndef f():\n  match x:\n    case [jax]: jax.pmap",
    "import jax\ndef f():\n  [(jax := a) for a in b]\n  jax.pmap",
    "import jax\nfor i in x:\n  jax.pmap\n  jax = other",
    "import jax, pmap_compat\npmap_compat.pmap(f)",
]
DEVICE_PUT = [
    "import jax\njax.device_put_replicated(x, d) #!\njax.device_put(x)",
    "from jax import device_put_sharded as put #!\nput(x, d) #!",
    "import jax\nif hasattr(jax, 'device_put_sharded'):\n  jax.device_put_sharded(x, d)",
    "import jax\nif hasattr(jax, 'device_put_sharded'): ...\nelse: jax.device_put_sharded #!",
    "import jax\nif hasattr(jax, 'pmap'):\n  jax.device_put_sharded(x, d) #!",
    "import jax\nif jax.__version_info__ < (0, 10): jax.device_put_sharded",
    "import jax\nif jax.__version_info__ >= (0, 4): jax.device_put_sharded #!",
    "try: from jax import device_put_sharded\nexcept ImportError: ...\ndevice_put_sharded(x)",
    "try:\n  import jax\n  from jax import device_put_sharded #!\nexcept ImportError: ...",
    "import jax\ntry: jax.device_put_sharded(x, d) #!\nexcept ValueError: ...",
]
PMAP_SHARDING = [
    "import jax\nisinstance(s, jax.sharding.PmapSharding) #!",
    "from jax.sharding import Mesh, PmapSharding #!\nPmapSharding.default(s) #!",
    "from jax import sharding as s\ns.PmapSharding #!\ns.NamedSharding",
    "import jax\nhasattr(jax.sharding, 'PmapSharding') and jax.sharding.PmapSharding",
    "import jax\nclass PmapSharding: ...\nPmapSharding()",
]
INTERNALS = [
    "from jax.interpreters.pxla import xla_pmap_p #!",
    "from jax.extend.core import primitives\nprimitives.xla_pmap_p #!\nprimitives.add_p",
    "from jax.interpreters import pxla\npxla.ShardingSpec #!\npxla.nonesuch",
    "import jax\nfrom mine import pxla\npxla.Chunked",
]
OPTION = [
    "import jax\njax.config.update('jax_pmap_shmap_merge', False) #!",
    "from jax import config\nif config.jax_pmap_shmap_merge: ... #!",
    "import jax\njax.config.values['jax_pmap_no_rank_reduction'] #!",
    "import os\nos.environ['JAX_PMAP_SHMAP_MERGE'] = '0' #!",
    "import jax\njax.config.update('jax_enable_x64', True)\nprint('jax_pmap_shmap_merge')",
    "import jax\nsettings.update('jax_pmap_shmap_merge', 1)",
    "import jax\ngetattr(jax.config, 'jax_pmap_shmap_merge', False)",
    "import jax\nif 'jax_pmap_shmap_merge' in jax.config.values:\n"
    "  jax.config.update('jax_pmap_shmap_merge', False)",
]
MOVED = [
    "import jax\njax.tree_map(f, x) #!\njax.tree.map(f, x)\njax.tree_util.tree_map(f, x)",
    "import jax\nm = jax.tree_map #!\nm.__name__",
    "from jax import core\ncore.DropVar #!\ncore.Tracer",
    "import jax\njax.typeof if hasattr(jax, 'typeof') else jax.core.get_aval",
    "import jax\njax.core.get_aval if hasattr(jax, 'typeof') else None #!",
    "import jax\ndef f(x):\n  if hasattr(jax, 'typeof'): return 1\n  return jax.core.get_aval(x)",
    "import jax\nOLD = jax.__version_info__ < (0, 6)\nif OLD: jax.tree_map\nelse: jax.tree_map #!",
    "import jax\nif jax.__version_info__ < (0, 99): jax.tree_map #!",
    "import jax\nif jax.__version__ < '0.6.0': jax.tree_map #!",  # as text, 0.12 is less
    "import jax\nif Version('0.6') > Version(jax.__version__): jax.tree_map",
    "import typing\nif typing.TYPE_CHECKING:\n  from jax.core import Var",
    "try: from jax.core import Var\nexcept ImportError: from jax import tree_map #!",
    "try: from jax import tree_map #!\nexcept ImportError: raise SystemExit('install JAX')",
    "try: from jax import core\nexcept ImportError: ...\ncore.Var #!",
    "import jax\ntry:\n  def f(): jax.tree_map #!\nexcept AttributeError: ...",
    "import jax, contextlib\nwith contextlib.suppress(AttributeError): jax.tree_map",
    "try: from jax.extend.core import Var\nexcept ImportError: from jax.core import Var",
]
REMOVED = [
    "import jax.numpy as jnp\njnp.clip(x, a_min=0) #!\njnp.clip(x, min=0)\nclip(x, a_min=0)",
    "import functools, jax\nfunctools.partial(jax.numpy.clip, a_max=1) #!",
    "import jax\njax.sharding.PositionalSharding(d).replicate() #!",
    "import jax.util #!\njax.util.safe_map #!",
    "import jax\nx.device_buffers[0] #!\nself.device_buffers",
    "import jax\njax.config.update('jax_spmd_mode', 'allow_all') #!",
    "try: import jax.util\nexcept ImportError: ...",
]
CASES = {
    "PM001": STOCK_PMAP,
    "PM002": DEVICE_PUT,
    "PM003": PMAP_SHARDING,
    "PM004": INTERNALS,
    "PM005": OPTION,
    "PM011": MOVED,
    "PM012": REMOVED,
}


@pytest.mark.parametrize("code, source", [(c, s) for c, cases in CASES.items() for s in cases])
def test_rule(code, source):
    assert_finds_marked(code, source)


def test_columns_count_characters():
    (finding,) = findings("import jax\nx = 'é𝒳'; jax.pmap")
    assert finding.location == (2, 11, None)


@pytest.mark.parametrize(
    "source",
    [
        "jax.pmap(f)  # pmap-compat: ignore[PM001]",
        "jax.pmap(f)  # type: ignore # pmap-compat: ignore[pm002, stock-pmap] until June",
        "jax.pmap(f)  # pmap-compat: ignore",
        "g(\n  jax.pmap(f),\n)  # pmap-compat: ignore[PM001]",
        "from jax import pmap  # pmap-compat: ignore[PM001]\npmap(f)",
        "jax.pmap(f)  # pmap-compat: ignore[PM002] #!",
        "jax.pmap(f)  # pmap-compat: ignore[PM001 #!",
        "jax.pmap(f, '# pmap-compat: ignore[PM001]') #!",
        "# pmap-compat: ignore[PM001]\njax.pmap(f) #!",
        "if jax.pmap: #!\n  pass  # pmap-compat: ignore[PM001]",
    ],
)
def test_ignore_comments(source):
    assert_finds_marked("PM001", f"import jax\n{source}")
