"""Three programs leave pmap by the steps of MIGRATION.md, against one baseline from JAX 0.7.2.

The `journeys` nox session runs this. It needs Flax, and in LEGACY_PYTHON an interpreter that has
JAX 0.7.2 and Flax.
"""

import json
import os
import re
import shutil
import textwrap

from tests.launch.commands import cli, execute
from tests.support import ROOT


class Journey:
    """Steps 1 to 4, up to the plan. A test makes the edits that a user would make from it."""

    def __init__(self, original, folder, *options, report=False):
        self.folder, self.options = folder, options
        self.script = folder / original.name
        shutil.copy(original, self.script)
        legacy = [os.environ["LEGACY_PYTHON"], "-m", "pmap_compat"]
        command = [*legacy, "record", *options, "baseline", self.script.name]
        recorded = execute(command, folder, path=[folder])
        assert recorded.returncode == 0, recorded.stderr
        assert "jax, 0.7.2 ->" in self.compare()
        cli(folder, "check", "--fix", self.script.name)
        if report:  # It costs a run, and the others have no read that needs it.
            assert self.run("run", "--report=report.json").returncode == 0
            cli(folder, "check", "--fix", "--from-report", "report.json", self.script.name)
            assert "[0]" not in self.script.read_text()
        assert "pmap_compat.pmap" in self.script.read_text()
        self.compare()
        planned = self.run("migrate", "--stop-after=3", "--json=plans.json")
        assert planned.returncode == 0, planned.stdout + planned.stderr
        (self.plan,) = json.loads((folder / "plans.json").read_text())["functions"]
        assert self.plan["verified"] and len(self.plan["source"].splitlines()) <= 25

    def run(self, command, *words):
        return cli(
            self.folder, command, *self.options, *words, self.script.name, path=[self.folder]
        )

    def compare(self, *words, status=0):
        result = self.run("compare", *words, "baseline")
        assert result.returncode == status, result.stdout + result.stderr
        assert "5 calls compared" in result.stderr or "10 calls compared" in result.stderr
        return result.stderr

    def edit(self, pattern, new):
        text, count = re.subn(pattern, lambda _: new, self.script.read_text(), flags=re.S)
        assert count == 1, pattern
        self.script.write_text(text)

    def edit_call_sites(self, adapter, edits):
        """Step 6. The plan must have listed exactly the lines that need a change."""
        sites = self.plan["call_sites"]
        assert len(sites) == len(edits)
        for site, (pattern, new) in zip(sites, edits.items()):
            assert re.search(pattern, site), site
            self.edit(pattern, new)
        self.edit(re.escape(adapter), self.plan["defines"])
        self.edit(r"import pmap_compat\n", "")
        assert "pmap_compat" not in self.script.read_text()
        assert not re.search(r"pmap[(,]", self.script.read_text())
        assert "Followed to jit or shard_map: train_step" in self.compare("--stock")


def test_the_classifier_moves_to_jit(tmp_path):
    journey = Journey(
        ROOT / "examples/legacy_classifier.py", tmp_path, "--cpu-devices=8", report=True
    )
    source, adapter = journey.plan["source"], journey.plan["adapter"]
    assert journey.plan["target"] == "jit"
    assert textwrap.indent(source, "    ") in (ROOT / "MIGRATION.md").read_text()
    journey.edit(
        r"@functools.partial\(pmap.*?(?=def main)", f"{source}\n\ntrain_step = {adapter}\n\n"
    )
    journey.compare()
    journey.edit_call_sites(
        adapter,
        {
            r"\w+.device_put_replicated\(params, devices\)": "jax.device_put(params, replicated)",
            r"points, labels = points.reshape[^\n]*": "",
            r"(\w+.unreplicate\(loss\)|loss\[0\])": "loss",
            r"(\w+.unreplicate\(params\)|jax.tree.map\(lambda x: x\[0\], params\))": "params",
        },
    )


def test_a_flax_model_moves_to_shard_map(tmp_path):
    journey = Journey(ROOT / "tests/migrate/programs/flax_model.py", tmp_path, "--cpu-devices=4")
    source, adapter = journey.plan["source"], journey.plan["adapter"]
    assert journey.plan["target"] == "shard_map"
    assert journey.plan["roles"]["state.batch_stats"] == journey.plan["roles"]["key"] == "rows"
    journey.edit(r"p_train_step = [^\n]*", f"{source}\n\np_train_step = {adapter}")
    journey.compare()
    stack = "jax.tree.map(lambda x: np.stack([x] * mesh.size), state.batch_stats)"
    journey.edit_call_sites(
        adapter,
        {
            r"jax_utils.replicate\(state\)": f"state.replace(batch_stats={stack})",
            r"common_utils.shard\(batch\)": "batch",
            r"\w+.unreplicate\(metrics\)": "metrics",
        },
    )


def test_a_job_of_two_processes_moves_and_its_mistakes_are_caught(tmp_path):
    journey = Journey(ROOT / "tests/migrate/programs/cluster_job.py", tmp_path)
    source, adapter = journey.plan["source"], journey.plan["adapter"]
    pasted = textwrap.indent(f"{source}\np_train_step = {adapter}", "    ")
    journey.edit(r"    p_train_step = [^\n]*", pasted)
    journey.compare()
    join = "jax.make_array_from_process_local_data"
    journey.edit_call_sites(
        adapter,
        {
            r"\w+.device_put_replicated\(np.zeros\(3, np.float32\), devices\)": (
                "jax.device_put(np.zeros(3, np.float32), jax.NamedSharding(mesh, P()))"
            ),
            r"x.reshape[^\n]*": f"({join}(jax.NamedSharding(mesh, P('batch')), v) for v in (x, y))",
            r"(\w+.unreplicate\(weights\)|weights\[0\])": "weights",
        },
    )
    journey.compare("--stock", "--replay")
    journey.edit(r"check_vma=False(?=[,)])", "check_vma=True")
    assert "call 1 in process" in journey.compare("--stock", status=1)
