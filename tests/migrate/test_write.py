"""`pmap-compat migrate --write` and `--diff`, end to end."""

import re
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tests.launch.commands import cli, environment, execute, needs_new_jax, write
from tests.processes import cluster
from tests.support import ROOT

pytestmark = needs_new_jax

PROGRAMS = ROOT / "tests/migrate/programs"
# With fewer threads, a loop of plain JAX that runs ahead can deadlock JAX 0.10 on CPUs.
DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "PJRT_NPROC": "8"}
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")


def assert_same_output(got, wanted):
    assert NUMBER.sub("", got) == NUMBER.sub("", wanted)  # The brackets show the shapes.
    got, wanted = (np.array(NUMBER.findall(text), float) for text in (got, wanted))
    np.testing.assert_allclose(got, wanted, atol=2e-4)


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    """Its folder after a run of two steps was watched, and the summary."""
    folder = shutil.copytree(PROGRAMS / "gallery", tmp_path_factory.mktemp("gallery") / "project")
    return folder, succeeded(cli(folder, "migrate", "--write", "train.py", "2", **DEVICES)).stdout


def test_a_longer_run_prints_what_the_original_does(gallery, tmp_path):
    folder, _ = gallery
    assert not (folder / "state.pkl").exists()
    wanted = succeeded(cli(tmp_path, "run", PROGRAMS / "gallery/train.py", "6", **DEVICES))
    got = succeeded(execute([sys.executable, folder / "train.py", "6"], tmp_path, **DEVICES))
    assert_same_output(got.stdout, wanted.stdout)
    for file in folder.glob("*.py"):
        assert not re.search(r"\bpmap\(|\.pmap|pmap_compat|device_put_", file.read_text())


@pytest.mark.parametrize(
    "line",
    [
        "self.weights = replicate(jnp.ones(N))",
        "in_axes=(REPLICATED, BATCH, REPLICATED), out_axes=REPLICATED",
        "self.early = jnp.copy(self.weights)",  # A later call donates them.
        "show(trainer.early, trainer.weights, first(np.eye(N)), copies(np.ones(2)).sum())",
        'unreplicate(state, {"seen": ROWS, ...: REPLICATED})',
        "show(state.seen.sum(), state.weights[1:])",
        "w = step(w, batch(i))",
        "show(average, replicate(w, axes=ROWS).sum(), w.mean())",
    ],
)
def test_values_lose_their_axis(gallery, line):
    assert line in (gallery[0] / "styles.py").read_text()


@pytest.mark.parametrize(
    "words",
    [
        "a line that never ran can reach it (`late.py:15: show(self.entries[-1][0])`)",
        "a line that never ran can reach it (`late.py:30: w = jnp.eye(N)`)",
        "traced only one way (`late.py:38: if is_shared:`)",
        "`state.seen`, `result.seen` of `step`: it may differ between devices",
        "- late.py: 15, 23, 30, 62",
        "ran only without it (`late.py:70: show(last[0], sum(history))`)",
        "agreed with the original in 21 calls, 20 printed lines and 1 saved file",
    ],
)
def test_the_summary_says_what_kept_its_axis_and_what_was_proven(gallery, words):
    assert words in gallery[1] and "given up" not in gallery[1]


RESUMING = """\
    # coding: latin-1
    import os, sys, time
    import jax
    import numpy as np

    def step(w, x):  # caf\xe9
        return w - jax.lax.pmean(x.mean(0), "i")

    path, started = sys.argv[1], time.time()
    w = np.load(path) + 1 if os.path.exists(path) else jax.random.normal(jax.random.PRNGKey(0), [3])
    w = jax.device_put_replicated(w, jax.local_devices())
    w = jax.pmap(step, "i")(w, np.arange(24.0).reshape(8, 3).reshape(jax.device_count(), -1, 3))
    w = jax.tree_map(lambda x: x[0], w)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    np.save(path, w)
    open(sys.argv[2], "w").write("changed")
    print(w, time.time() - started)
"""


def test_diff_gives_a_patch_and_leaves_no_trace(tmp_path):
    project, old = tmp_path / "project", write(tmp_path / "old.txt", "kept")
    project.mkdir()
    source = textwrap.dedent(RESUMING).replace("\n", "\r\n").encode("latin-1")
    (project / "train.py").write_bytes(source)
    words = "migrate", "--diff", "--written-for=0.4.38", "train.py", tmp_path / "out/w.npy", old
    launcher = [sys.executable, "-m", "pmap_compat", *map(str, words)]
    result = subprocess.run(
        launcher, cwd=project, env=environment(**DEVICES), capture_output=True, timeout=180
    )
    assert result.returncode == 0, result.stderr.decode()
    assert b"`jit`, because" in result.stderr and b"1 printed line and 2 saved" in result.stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["old.txt", "project", "train.py"]
    assert (old.read_text(), (project / "train.py").read_bytes()) == ("kept", source)

    subprocess.run(["git", "apply", "-"], cwd=project, input=result.stdout, check=True, timeout=60)
    edited = (project / "train.py").read_bytes()
    assert b"# caf\xe9\r\n    return w - x.mean(0)\r\n" in edited
    assert b'jax.config.update("jax_threefry_partitionable", False)\r\n' in edited
    assert b"w = jax.jit(step)(w, shard(np.arange(24.0).reshape(8, 3)))\r\nos.makedirs" in edited
    assert edited.count(b"\n") == edited.count(b"\r\n")
    assert "shard_map" not in (project / "spmd.py").read_text()


def test_nothing_is_written_if_the_edited_program_fails(tmp_path):
    source = "import jax\nx = jax.pmap(abs)(jax.numpy.ones(1))\njax.sharding.PmapSharding\n"
    write(tmp_path / "train.py", source)
    result = cli(tmp_path, "migrate", "--write", "train.py")
    assert result.returncode == 1 and "No file was changed" in result.stderr
    assert 'File "train.py"' in result.stderr and "PmapSharding" in result.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == [source]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Gloo")
def test_a_program_that_was_watched_on_one_process_is_right_on_two(tmp_path):
    shutil.copy(PROGRAMS / "cluster_job.py", tmp_path / "moved_job.py")
    result = succeeded(cli(tmp_path, "migrate", "--write", "--cpu-devices=2", "moved_job.py"))
    assert "Replicated: `weights`" in result.stdout
    original = "run", "-m", "tests.migrate.programs.cluster_job"
    wanted = cluster.launch("pmap_compat", *original)
    got = cluster.launch("moved_job", env={"PYTHONPATH": str(tmp_path)})
    for new, old in zip(got, wanted):
        assert (new.status, old.status) == (0, 0), new.output + old.output
        assert_same_output(*(x.output[x.output.index("weights") :] for x in (new, old)))
