import json

import jax
import pytest

from pmap_compat._older import NEW_PARAMETERS
from pmap_compat._tools.check.installed import pins
from tests.support import needs_our_engine


@pytest.fixture
def install(project):
    def make(name, source="", requires=(), **more):
        files = {f"{name}/__init__.py": f"import jax\n{source}"}
        files |= {f"{name}/{module}.py": f"import jax\n{text}" for module, text in more.items()}
        files[f"{name}/a_test.py"] = "from jax import nonesuch"
        for file, text in files.items():
            project(f"site/{file}", text)
        lines = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
        project(f"site/{name}-1.2.dist-info/METADATA", f"Name: {name}\nVersion: 1.2\n{lines}")
        project(f"site/{name}-1.2.dist-info/RECORD", "".join(f"{file},,\n" for file in files))

    return make


def verdicts(cli):
    status, out, _ = cli("check", "--installed", "site")
    assert status == 1
    return dict(line.split(" 1.2: ") for line in out.splitlines() if " 1.2: " in line), out


@needs_our_engine
def test_each_distribution_gets_the_least_that_serves_it(install, project, cli):
    stock = jax.pmap
    install("plain", "jax.device_put_replicated")
    install("old", "jax.tree_map, jax.sharding.PmapSharding, jax.numpy.clip(x, a_min=0)")
    install("middle", "jax.sharding.PositionalSharding", requires=["jax>=0.5.1"])
    install("dead", "def f(): jax.tree_multimap", requires=["jax>=0.4.27"])
    install("caller", "jax.pmap")
    install("fine", "jax.jit(f, static_argnums=0), jax.numpy.sum(x, axis=0), jax.Array.shape")
    project("site/half-1.dist-info/RECORD", "")
    found, out = verdicts(cli)
    assert found.keys() == {"plain", "old", "middle"}
    assert found["plain"] == "`pmap-compat run` covers it"
    assert found["old"] == "`pmap-compat run --written-for 0.4.38` (or up to 0.5.3) covers it"
    assert "--written-for 0.6.2" in found["middle"]  # it never ran on 0.4.38
    assert "restores: caller 1.2" in out and "use `pmap-compat run --written-for 0.5.3`" in out
    listed = json.loads(cli("check", "--installed", "site", "--format", "json")[1])["distributions"]
    assert {d["name"]: d["covered_by"] for d in listed}["old"] == "run --written-for 0.4.38"
    assert jax.pmap is stock


@needs_our_engine
def test_what_no_table_lists_is_found_by_trying(install, cli):
    install("private", "from . import core", core="from jax._src.core import nonesuch")
    install("binary", "import jaxlib.nonesuch")
    install("corner", "jax.tree_map", extra="jax.lax.nonesuch")
    install("keyword", "def f(x): return jax.numpy.sum(x, nonesuch=1)")
    install("option", "jax.config.update('jax_nonesuch', 1)")
    install("both", "try: from jax import gone\nexcept ImportError: from jax import lost")
    install("guarded", "if not hasattr(jax, 'typeof'): jax.nonesuch")
    install("annotated", hints="from __future__ import annotations\ndef f(x: jax.Nonesuch): ...")
    install("supplied", "jax.mine = 1", user="jax.mine")
    install("walker", "def f(eqn): funs, params = eqn.primitive.get_bind_params(eqn.params)")
    install("starred", "from jax.numpy import *\nlen(zeros(1))")
    found, _ = verdicts(cli)
    assert found.pop("walker").startswith("upgrade, since it interprets jaxprs")
    fatal = "upgrade, since it cannot be imported; nothing restores"
    assert found == {
        "private": f"{fatal} jax._src.core.nonesuch (private/core.py:2)",
        "binary": f"{fatal} jaxlib.nonesuch (binary/__init__.py:2)",
        "option": f"{fatal} jax_nonesuch (option/__init__.py:2)",
        "both": f"{fatal} jax.lost (both/__init__.py:3)",
        "keyword": "upgrade if you use the code that needs jax.numpy.sum(nonesuch=) "
        "(keyword/__init__.py:2)",
        "corner": "upgrade if you use the code that needs jax.lax.nonesuch (corner/extra.py:2); "
        "`pmap-compat run --written-for 0.4.38` (or up to 0.5.3) covers the rest",
    }


@needs_our_engine
def test_an_interpreter_whose_rules_lack_new_parameters_is_not_covered(install, cli):
    apply = "\ndef apply(eqn, x): return rules[eqn.primitive](x, **eqn.params)"
    install("table", "jax.tree_map; rules = {jax.lax.sqrt_p: (lambda x: x * x, abs)}" + apply)
    install("filed", "from jax.lax import exp_p\ndef f(x): ...\nrules[exp_p] = f" + apply)
    install(
        "open", "rules = {jax.lax.sqrt_p: lambda x, **_: x, jax.lax.neg_p: lambda x: x}" + apply
    )
    install("named", "rules = {jax.lax.sqrt_p: lambda x, *, accuracy: x}" + apply)
    install("dropped", "rules = {jax.lax.sqrt_p: lambda x: x}\nrules[jax.lax.sqrt_p](1)")
    needs = "upgrade if you use the code that needs"
    assert verdicts(cli)[0] == {
        "table": f"{needs} jax.lax.sqrt_p without accuracy (table/__init__.py:2); "
        "`pmap-compat run --written-for 0.4.38` (or up to 0.5.3) covers the rest",
        "filed": f"{needs} jax.lax.exp_p without accuracy (filed/__init__.py:4)",
    }


@needs_our_engine
def test_the_new_parameters_are_those_that_jax_passes():
    x = jax.numpy.ones((2, 2))
    calls = {
        "dot_general_p": lambda x: x @ x,
        "reduce_sum_p": lambda x: jax.lax.reduce_sum(x, (0,)),
        "rng_bit_generator_p": lambda x: jax.lax.rng_bit_generator(x.ravel().view("u4"), (1,)),
        "mul_p": lambda x: x * x,
        "top_k_p": lambda x: jax.lax.top_k(x, 1),
    }
    for name, parameter, since in NEW_PARAMETERS:
        if since <= jax.__version_info__:
            call = calls.get(name) or getattr(jax.lax, name.removesuffix("_p"))
            equation = jax.make_jaxpr(call)(x).eqns[-1]
            assert equation.primitive is getattr(jax.lax, name) and parameter in equation.params


def test_pins_editable_installs_and_unlisted_files_are_not_passed_over(install, project, cli):
    install("pinned", requires=["numpy<2", "scipy (>=1.9)"])
    install("numpy")
    project(
        "site/hidden-1.2.dist-info/METADATA", "Name: hidden\nVersion: 1.2\nRequires-Dist: jax\n"
    )
    folder = project("work/mine.py", "from jax import tree_map").parent
    origin = {"url": folder.as_uri(), "dir_info": {"editable": True}}
    project("site/mine-1.2.dist-info/METADATA", "Name: mine\nVersion: 1.2\n")
    project("site/mine-1.2.dist-info/direct_url.json", json.dumps(origin))
    found, out = verdicts(cli)
    assert found["pinned"].startswith("it pins numpy<2, but") and "--written-for" in found["mine"]
    assert "numpy 1.2 is too old" in out and "list their files: hidden 1.2" in out


@pytest.mark.parametrize(
    ("requirement", "is_broken"),
    {
        "numpy<2.2": True,
        "NumPy (>=1.20, <2.0.0)": True,
        "numpy==1.26.4": True,
        "numpy==2.1.*": True,
        "numpy~=1.26": True,
        "numpy<2; python_version >= '3.9'": True,
        "numpy<=2.2.0": False,
        "numpy<2.2.1": False,
        "numpy==2.*": False,
        "numpy~=2.0": False,
        "numpy>=1.20,!=2.0": False,
        "numpy<2; python_version < '3.9'": False,
        "numpy<2; extra == 'test'": False,
        "numpyro<1": False,
    }.items(),
)
def test_which_pins_are_broken(requirement, is_broken):
    assert any(pins.broken([requirement], {"numpy": (2, 2)})) == is_broken
