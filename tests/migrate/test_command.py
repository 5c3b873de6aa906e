"""`pmap-compat migrate`, end to end, and `as_pmap` on two processes."""

import json
import sys
import textwrap

import pytest

from tests.launch.commands import cli, write
from tests.processes import cluster
from tests.support import needs_our_engine

pytestmark = needs_our_engine

ENDLESS = """\
    import jax, numpy as np

    @jax.pmap
    def score(w, x):
        return x @ w  # é

    w = jax.device_put_replicated(np.ones(3), jax.devices())
    data = np.arange(24.0).reshape(8, 3)
    while True:
        scores = score(w, data.reshape(jax.device_count(), -1, 3))
        best = scores.reshape(-1).max(), w[0], data.shape[0]
"""


def test_an_endless_program_is_stopped_and_planned(tmp_path):
    write(tmp_path / "train.py", ENDLESS)
    result = cli(tmp_path, "migrate", "--cpu-devices=2", "--stop-after=9", "--json=p", "train.py")
    assert result.returncode == 0, result.stderr
    assert "score (train.py:3" in result.stdout and "1 of 1 plan verified" in result.stdout
    document = json.loads((tmp_path / "p").read_text())
    assert document["stopped"] and "--stop-after 9 ended the program" in result.stderr
    (plan,) = document["functions"]
    assert (plan["target"], plan["verified"], plan["calls"]) == ("shard_map", True, 9)
    assert plan["roles"] == {"w": "replicated", "x": "batch", "result": "rows"}
    assert plan["source"].endswith("= sharded(score, in_axes=(REPLICATED, BATCH))\n")
    assert [site.partition("  -> ")[2] for site in plan["call_sites"]] == [
        "w = replicate(np.ones(3))",
        "scores = score(w, data)",
        "best = scores.reshape(-1).max(), w, data.shape[0]",
    ]
    assert (tmp_path / "train.py").read_text() == textwrap.dedent(ENDLESS)


def test_a_program_without_a_plan_fails(tmp_path):
    write(tmp_path / "train.py", "raise SystemExit(3)")
    result = cli(tmp_path, "migrate", "--json=-", "train.py")
    assert result.returncode == 1 and json.loads(result.stdout)["functions"] == []
    assert "--stop-after" not in result.stderr
    assert "status 3" in result.stderr and "called no pmapped function" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs Gloo")
def test_two_processes():
    for worker in cluster.launch(__name__, seconds=90):
        assert worker.status == 0, worker.output


def work():
    import jax
    import numpy as np

    import pmap_compat as pc
    from tests.support import assert_close, ramp

    def step(w, x, rate):
        return w - rate * jax.lax.pmean(x.mean(0), "i"), 2 * x

    x = np.split(ramp(4, 2, 3), 2)[jax.process_index()]
    old = pc.pmap(step, "i", in_axes=(0, 0, None), donate_argnums=0)
    plan = pc.plan_migration(old, pc.replicate(ramp(3)), x, 0.5)
    assert (plan.target, plan.verified) == ("jit", True), plan
    names = {"step": step, "pmap_compat": pc}
    exec(plan.source, names)
    w = pc.replicate(ramp(3))
    got = eval(plan.adapter, names)(w, x, jax.numpy.float32(0.5))
    assert w.is_deleted()
    assert_close(got, old(pc.replicate(ramp(3)), x, 0.5))
    moved = pc.from_pmap_layout(got, ("replicated", "batch"))
    assert (moved[0].shape, moved[1].shape) == ((3,), (8, 3))
    assert_close(pc.to_pmap_layout(moved, ("replicated", "batch")), got)

    # Rows that are equal within each process are not thereby replicated.
    plan = pc.plan_migration(old, np.full((2, 3), jax.process_index(), np.float32), x, 0.5)
    assert plan.verified and plan.roles["w"] == "rows", plan


if __name__ == "__main__":
    cluster.join()
    work()
