"""Random small programs, taken off pmap by `migrate --write` and then held to their old numbers.

    python -m tests.migrate.generated [--count N] [--first SEED] [--legacy PYTHON] [--keep FOLDER]

The command watches a short run. The verdict comes from a longer one, which reaches branches that
the command never saw. Most sizes equal the number of devices, so that a wrong axis raises no error.
"""

import argparse
import contextlib
import io
import json
import os
import random
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

WATCHED_STEPS, JUDGED_STEPS = "3", "9"
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?|nan|inf")

PREDICTIONS = [
    *['x @ params["w"] + params["b"]'] * 4,
    '(x - x.mean(0)) @ params["w"] + params["b"]',
    '(x + jnp.flip(x, 0) / 2) @ params["w"] + params["b"]',
    'x @ params["w"] + params["b"] + 0.1 * lax.axis_index("i")',
    '(x - lax.pmean(x.mean(0), "i")) @ params["w"] + params["b"]',
]
LOSSES = [
    *["(error**2).mean()"] * 4,
    "(error**2).sum() / 8",
    "(error**2 * (x > 0)).sum() / (1 + (x > 0).sum())",
    "jnp.sqrt((error**2).mean())",
]
REDUCTIONS = [
    *['grads = lax.pmean(grads, "i")'] * 4,
    'grads = lax.psum(grads, "i")',
    'grads = jax.tree.map(lambda g: lax.psum(g, "i") / lax.psum(1, "i"), grads)',
    'grads = lax.pmean(jax.tree.map(lambda g: jnp.clip(g, -0.4, 0.4), grads), "i")',
    'grads = jax.tree.map(lambda g: jnp.where(t < 5, lax.pmean(g, "i"), g), grads)',
    'grads = jax.tree.map(lambda g: jnp.where(t % 4 == 3, lax.psum(g, "i"), 0), grads)',
    'grads = {"w": lax.pmean(grads["w"], "i"), "b": grads["b"]}',
    'grads = grads if late else lax.pmean(grads, "i")',
    'grads = lax.psum(grads, "i") if late else lax.pmean(grads, "i")',
]
METRICS = [*['lax.pmean(loss, "i")'] * 3, "loss", 'lax.pmax(loss, "i")']
# How `step` is mapped: what stands above it, what follows it, and the callable that results.
OPTIONS = 'axis_name="i", static_broadcasted_argnums=2'
DEFINITIONS = [
    ("", f"p_step = jax.pmap(step, {OPTIONS})", "p_step"),
    ("", f"p_step = pmap(step, {OPTIONS}, donate_argnums=0)", "p_step"),
    (f"@functools.partial(jax.pmap, {OPTIONS})", "", "step"),
    ("", f"def mapped(f):\n    return jax.pmap(f, {OPTIONS})\np_step = mapped(step)", "p_step"),
    (
        "",
        f"class Trainer:\n    def __init__(self):\n        self.update = jax.pmap(step, {OPTIONS})"
        "\ntrainer = Trainer()",
        "trainer.update",
    ),
]
REPLICATIONS = [
    "jax.device_put_replicated({}, jax.local_devices())",
    "jax.tree.map(lambda a: jnp.stack([a] * n), {})",
    "jax.tree.map(lambda a: jnp.array([a] * n), {})",
    "jax.tree.map(lambda a: jnp.broadcast_to(a, (n, *a.shape)), {})",
    "jax.pmap(lambda _: {})(np.arange(n))",
    "copies({})",
]
BATCHES = [
    "draw().reshape(n, -1, 4)",
    "split(draw())",
    "jax.device_put_sharded(list(split(draw())), jax.local_devices())",
    "np.stack(np.split(draw(), n))",
    "draw().reshape(-1, n, 4).swapaxes(0, 1)",
]
READS = [
    *["show(loss[0])"] * 3,
    "show(loss.mean())",
    "show(loss.sum())",
    "show(np.asarray(loss)[0])",
    "show(first(loss))",
    "show(loss[-1])",
    "history.append(loss)",
]
DECOYS = [
    "show(first((1.0, 2.0)))",
    "show(first(np.eye(4)))",
    "show(split(np.arange(8.0))[1])",
    "show(copies(np.ones(4)).sum())",
    'show(unreplicate(state)[0]["w"][0])',
    "show(state[1][0])",
]
LATE = [
    'show(state[0]["w"][0])',
    'show(unreplicate(state)[0]["w"])',
    'show(state[0]["w"].sum(), len(state[0]["b"].shape))',
    "show(loss.sum())",
    "show(*[leaf[0] for leaf in jax.tree.leaves(state)])",
    'show(jax.pmap(lambda p: lax.psum(p["b"], "j"), "j")(state[0]))',
    'state[0]["b"] = jnp.asarray(np.asarray(state[0]["b"]) + np.eye(4, dtype="float32"))',
    "state = copies(unreplicate(state))",
    'show(locals()["loss"].sum())',
    "show(np.sum(history))",
]
ENDINGS = [
    'show(unreplicate(state)[0]["w"])',
    'show(jax.device_get(jax.tree.map(lambda a: a[0], state[0]))["w"])',
    'show(state[0]["w"][0], state[0]["b"][0])',
    'show(state[0]["w"][0], np.asarray(state[0]["b"]))',
    'show(state[0]["w"][0], state[2].sum())',
]

IMPORTS = """\
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, pmap

n = jax.local_device_count()
"""
LIBRARY = """
def show(*values):
    print(*(np.round(np.asarray(value, "float64"), 5).tolist() for value in values))

def first(value):
    return value[0]

def split(array):
    return array.reshape(n, -1, *array.shape[1:])

def copies(tree):
    return jax.tree.map(lambda a: np.stack([a] * n), tree)

def unreplicate(tree):
    return jax.tree.map(lambda a: a[0], tree)

{decorator}
def step(state, x, late):
    params, t, seen = state

    def loss_of(params):
        error = {prediction} - x
        return {loss}

    loss, grads = jax.value_and_grad(loss_of)(params)
    {reduction}
    params = jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)
    return (params, t + 1, seen + {seen}), {metric}

{definition}
"""
MAIN = """
def main(steps):
    rng, history = np.random.default_rng(0), []
    draw = lambda: rng.normal(size=(16, 4)).astype("float32")
    initial = {{"w": draw()[:4], "b": draw()[0]}}, np.zeros((), "int32"), np.zeros((), "float32")
    state = {replication}
    for i in range(steps):
        state, loss = {callable}(state, {batch}, {late})
        {read}
        {decoy}
        if i == 6:
            {branch}
    {ending}

main(int(sys.argv[1]))
"""


def program(seed):
    """The files of one program, by name."""
    rng = random.Random(seed)
    decorator, definition, callable = rng.choice(DEFINITIONS)
    library = LIBRARY.format(
        decorator=decorator,
        definition=definition,
        prediction=rng.choice(PREDICTIONS),
        loss=rng.choice(LOSSES),
        reduction=rng.choice(REDUCTIONS),
        seen=rng.choice(["1", "1", "x.sum()", 'lax.psum(x.sum(), "i")']),
        metric=rng.choice(METRICS),
    )
    main = MAIN.format(
        callable=callable,
        replication=rng.choice(REPLICATIONS).format("initial"),
        batch=rng.choice(BATCHES),
        late=rng.choice(["False", "False", "i > 4"]),
        read=rng.choice(READS),
        decoy=rng.choice([*DECOYS, *["pass"] * 6]),
        branch=rng.choice([*LATE, *["show(i)"] * 10]),
        ending=rng.choice(ENDINGS),
    )
    if rng.random() < 0.5:
        return {"train.py": IMPORTS + library + main}
    names = f"copies, first, show, split, unreplicate, {callable.partition('.')[0]}"
    return {
        "steps.py": IMPORTS + library,
        "train.py": f"{IMPORTS}from steps import {names}\n{main}",
    }


def write(folder, files):
    folder.mkdir(parents=True)
    for name, source in files.items():
        (folder / name).write_text(source)


def python(*arguments, interpreter=sys.executable, folder=None, timeout=600):
    root = str(Path(__file__).parents[2])
    settings = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "PJRT_NPROC": "8"}
    env = {**os.environ, **settings, "JAX_PLATFORMS": "cpu", "PYTHONPATH": root}
    command = [interpreter, *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=timeout
    )


def printed_by_each(folders):
    """Runs the programs in this process, which saves importing JAX for each."""
    for folder in folders:
        sys.argv, output = ["train.py", JUDGED_STEPS], io.StringIO()
        sys.path.insert(0, folder)
        with contextlib.redirect_stdout(output):
            try:
                runpy.run_path(f"{folder}/train.py", run_name="__main__")
            except Exception as error:
                print(f"it fails: {error!r}")
        sys.path.remove(folder)
        for file in Path(folder).glob("*.py"):
            sys.modules.pop(file.stem, None)
        yield output.getvalue()


def outputs(folders, *launcher, interpreter=sys.executable):
    run = python(*launcher, "-m", __spec__.name, "--print", *folders, interpreter=interpreter)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def same_numbers(got, wanted):
    if NUMBER.sub("", got) != NUMBER.sub("", wanted):  # The brackets show the shapes.
        return False
    pairs = zip(*(map(float, NUMBER.findall(text)) for text in (got, wanted)))
    return all(abs(a - b) <= 5e-5 + 2e-4 * abs(b) for a, b in pairs)


def faults(seeds, scratch, legacy=None):
    """What went wrong for each seed, or None. The answers are `legacy`'s, or else the shim's."""
    before, after = ([scratch / f"{seed}-{side}" for seed in seeds] for side in ("old", "new"))
    runs = []
    for seed, old, new in zip(seeds, before, after):
        write(old, program(seed))
        shutil.copytree(old, new)
        command = "-m", "pmap_compat", "migrate", "--write", "train.py", WATCHED_STEPS
        runs.append(python(*command, folder=new))
        (new / "summary.txt").write_text(runs[-1].stdout + runs[-1].stderr)
    shim = () if legacy else ("-m", "pmap_compat", "run")
    answers = outputs(before, *shim, interpreter=legacy or sys.executable)
    for seed, new, run, got, wanted in zip(seeds, after, runs, outputs(after), answers):
        assert "it fails" not in wanted, (seed, wanted)
        source = "".join(file.read_text() for file in new.glob("*.py"))
        if run.returncode:
            yield seed, f"refused: {(run.stdout + run.stderr)[-400:]}"
        elif left := re.search(r"\bpmap\(|import .*\bpmap|\.device_put_(repl|shard)", source):
            yield seed, f"still has {left[0]}"
        else:
            yield seed, None if same_numbers(got, wanted) else f"WRONG: {got[-400:]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--legacy", help="a Python with JAX 0.7.2, for the answers")
    parser.add_argument("--keep", type=Path, help="a new folder for the programs and summaries")
    parser.add_argument("--print", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.print:
        return print(json.dumps(list(printed_by_each(args.print))))
    seeds, failed = range(args.first, args.first + args.count), 0
    with tempfile.TemporaryDirectory() as scratch:
        for start in range(0, len(seeds), 20):
            folder = (args.keep or Path(scratch)).absolute()
            for seed, fault in faults(seeds[start : start + 20], folder, args.legacy):
                if fault:
                    failed += 1
                    print(f"seed {seed}:\n{textwrap.indent(fault, '  ')}", flush=True)
    print(f"{len(seeds) - failed} passed, {failed} failed")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
