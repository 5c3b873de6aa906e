"""Run random programs on the legacy engine and on the shim, and compare what they observe.

    python -m tests.differential.compare --legacy PYTHON [--first N] [--count N] [--devices N]

With fewer than 8 devices the shim runs oversubscribed, and must still give the 8-device answers.
`--platform cuda --devices 1` runs it on a GPU; the legacy engine stays on the CPU.
"""

import argparse
import faulthandler
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

SECONDS_PER_PROGRAM = 60
PROGRAMS_PER_WORKER = (
    250  # Compiled code is mapped into memory, and a process has only so many maps.
)


def work(seeds, log, oversubscribe):
    import pmap_compat

    pmap_compat.install(oversubscribe=oversubscribe)
    from tests.differential import programs

    warnings.simplefilter("ignore")
    with open(log, "a", buffering=1) as out:
        for seed in seeds:
            faulthandler.dump_traceback_later(SECONDS_PER_PROGRAM, exit=True)
            print(json.dumps([seed, "crashed or hung"]), file=out)
            try:
                seen = [
                    [str(x.dtype), x.shape, x.astype(float).ravel().tolist()]
                    for x in programs.run(seed)
                ]
            except Exception as error:
                seen = f"{type(error).__name__}: {error}"[:300]
            print(json.dumps([seed, seen]), file=out)


def observe(python, seeds, devices, log, platform="cpu"):
    """Each program's arrays, or a string if it failed. A worker that dies is replaced."""
    env = os.environ | {
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        "JAX_PLATFORMS": platform,
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",  # Accelerators default to fewer bits.
        "JAX_DISABLE_MOST_OPTIMIZATIONS": str(platform == "cpu"),  # Compiling takes the time.
    }
    log.touch()
    before = None
    while True:
        seen = dict(map(json.loads, log.read_text().splitlines()))
        todo = [seed for seed in seeds if seed not in seen][:PROGRAMS_PER_WORKER]
        if not todo:
            return seen
        if todo == before:
            sys.exit(f"{python} could not start a worker")
        print(f"{python}: {len(seen)} programs done", file=sys.stderr)
        job = json.dumps([todo, str(log), devices < 8])
        command = [python, "-m", __spec__.name, "--work", job]
        subprocess.run(command, env=env, timeout=SECONDS_PER_PROGRAM * (len(todo) + 1), check=False)
        before = todo


def difference(legacy, shim):
    if isinstance(shim, str):
        return shim
    if [entry[:2] for entry in legacy] != [entry[:2] for entry in shim]:
        return "dtypes or shapes differ"
    for number, ((_, _, wanted), (_, _, got)) in enumerate(zip(legacy, shim)):
        scale = max(map(abs, wanted), default=0)
        if not np.allclose(got, wanted, rtol=1e-3, atol=1e-3 * scale + 1e-4):
            return f"array {number} is {got[:6]}, not {wanted[:6]}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--legacy", required=True, help="an interpreter with JAX 0.7.2")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--platform", default="cpu", help="the shim's, as in JAX_PLATFORMS")
    parser.add_argument("--legacy-log", type=Path, help="keep the legacy answers here, for reuse")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.count)
    with tempfile.TemporaryDirectory() as scratch:
        legacy = observe(args.legacy, seeds, 8, args.legacy_log or Path(scratch, "legacy"))
        runnable = [seed for seed in seeds if not isinstance(legacy[seed], str)]
        shim = observe(sys.executable, runnable, args.devices, Path(scratch, "shim"), args.platform)
    found = {seed: why for seed in runnable if (why := difference(legacy[seed], shim[seed]))}
    for seed, why in found.items():
        print(f"seed {seed}: {why}")
    skipped = len(seeds) - len(runnable)
    print(f"{len(runnable) - len(found)} passed, {len(found)} failed, {skipped} skipped")
    sys.exit(bool(found) or not runnable)


if __name__ == "__main__":
    work(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--work"] else main()
