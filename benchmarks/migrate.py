"""The time of `pmap-compat migrate --write` as a multiple of one run of the program.

    python -m benchmarks.migrate [--repeats N]

Each program runs on 8 CPU devices, under `pmap-compat run` and under `migrate --write` in turn,
each time from a fresh copy. The figures are the best wall times.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROGRAMS = {
    "classifier, 301 steps, to jit": (ROOT / "examples/legacy_classifier.py",),
    "13 maps in 5 files, to shard_map": (ROOT / "tests/migrate/programs/gallery/train.py", "20"),
}


def seconds(command: list[str], script: Path, *arguments: str) -> float:
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    words = [sys.executable, "-m", "pmap_compat", *command, "--cpu-devices=8", script.name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(script.parent, Path(scratch, "project"))
        start = time.perf_counter()
        subprocess.run(
            [*words, *arguments], cwd=folder, env=env, check=True, capture_output=True, timeout=300
        )
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=2)
    repeats = range(parser.parse_args().repeats)
    print("| Program | One run | `migrate --write` | Ratio |\n| --- | --- | --- | --- |")
    for label, program in PROGRAMS.items():
        commands = ["run"], ["migrate", "--write"]
        pairs = [[seconds(command, *program) for command in commands] for _ in repeats]
        run, migration = map(min, zip(*pairs))
        print(f"| {label} | {run:.1f} s | {migration:.1f} s | {migration / run:.1f}x |")


if __name__ == "__main__":
    main()
