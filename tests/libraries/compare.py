"""Run the programs on frozen libraries and a new JAX: `python -m tests.libraries.compare DIR`.

Each program has to give the answer that the stack's own JAX gave. One that is listed as out of
reach has to fail, and `check --installed` has to name its package as one to upgrade.
`--record` runs the old JAX instead, and rewrites the answers. Environments are kept in DIR.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.environments import ROOT, environment

HERE = Path(__file__).parent
TODAY = "0.12.1"
WRITTEN_FOR = {"2024": "0.4.38", "2025": "0.6.2"}
OUT_OF_REACH = {"kfac_jax": "kfac-jax"}
PROGRAMS = re.findall(r"@program\ndef (\w+)", (HERE / "programs.py").read_text())


def interpreter(folder, stack, jax):
    pins = [line for line in (HERE / f"stack-{stack}.txt").read_text().splitlines() if "==" in line]
    pins = [re.sub(r"^(jax|jaxlib)==.*", rf"\1=={jax}", pin) for pin in pins]
    return environment(folder / f"{stack}-{jax}", "3.12", "--no-deps", *pins)


def run(*command):
    devices = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    env = os.environ | devices | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)


def answer(name, *launcher):
    """The program's answer and None, or None and the end of its error."""
    done = run(*launcher, "-m", "tests.libraries.programs", name)
    if done.returncode:
        return None, done.stderr[-800:]
    return json.loads(done.stdout.splitlines()[-1]), None


def agree(wanted, got):
    return len(wanted) == len(got) and all(
        shape == other_shape and math.isclose(total, other_total, rel_tol=2e-4, abs_tol=1e-6)
        for (shape, total), (other_shape, other_total) in zip(wanted, got)
    )


def record(folder, stack, names):
    python, file = interpreter(folder, stack, WRITTEN_FOR[stack]), HERE / f"answers-{stack}.json"
    answers = json.loads(file.read_text())
    for name in names:
        answers[name], error = answer(name, python)
        if error:
            sys.exit(f"{stack} {name} fails on its own JAX:\n{error}")
    lines = (f"{json.dumps(name)}: {json.dumps(answers[name])}" for name in sorted(answers))
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def failures(folder, stack, names):
    command = interpreter(folder, stack, TODAY), "-m", "pmap_compat"
    answers = json.loads((HERE / f"answers-{stack}.json").read_text())
    verdicts = run(*command, "check", "--installed").stdout if OUT_OF_REACH.keys() & names else ""
    for name in names:
        got, error = answer(name, *command, "run", "--written-for", WRITTEN_FOR[stack])
        if package := OUT_OF_REACH.get(name):
            is_named = re.search(rf"^{package} \S+: upgrade", verdicts.replace("_", "-"), re.M)
            problem = None if error and is_named else f"should fail, and {package} be named"
        else:
            problem = error or (None if agree(answers[name], got) else f"gives {got}")
        print(stack, name, problem or (f"needs a newer {package}" if package else "ok"), flush=True)
        if problem:
            yield name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stacks", nargs="+", choices=WRITTEN_FOR, default=list(WRITTEN_FOR))
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()

    folder, failed = args.folder.resolve(), []
    for stack in args.stacks:
        if args.record:
            record(folder, stack, args.only)
        else:
            failed += failures(folder, stack, args.only)
    sys.exit(f"failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
