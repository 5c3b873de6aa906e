"""A process that times tasks on request, and its handle in the process that asks."""

from __future__ import annotations

import argparse
import faulthandler
import functools
import gc
import json
import os
import subprocess
import sys
import time
from typing import Any

SECONDS_PER_REQUEST = 600


class Worker:
    def __init__(
        self,
        python: str,
        devices: int = 8,
        install: bool = False,
        platform: str = "cpu",
        without: str = "",
    ) -> None:
        settings = {
            "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
            "JAX_PLATFORMS": platform,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The workers share an accelerator.
        }
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.worker", f"--without={without}", *["--install"] * install],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def measure(self, workload: str, engine: str, **options: int) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([workload, engine, options]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            sys.exit(f"the worker died on {workload} with {engine}")
        return json.loads(answer)

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()


def serve() -> None:
    import jax
    import numpy as np

    from benchmarks import engines, workloads

    @functools.lru_cache(maxsize=8)
    def warm_task(workload: str, engine: str, **options: int) -> workloads.Task:
        task = getattr(workloads, workload)(engines.ENGINES[engine](), **options)
        jax.block_until_ready(task.run(task.prepare()))
        return task

    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    machine = {"jax": jax.__version__, "devices": devices}
    for line in sys.stdin:
        faulthandler.dump_traceback_later(SECONDS_PER_REQUEST, exit=True)
        workload, engine, options = json.loads(line)
        task = warm_task(workload, engine, **options)
        prepared = jax.block_until_ready(task.prepare())
        gc.collect()
        start = time.perf_counter()
        result = jax.block_until_ready(task.run(prepared))
        seconds = (time.perf_counter() - start) / task.operations
        checksum = sum(float(np.abs(np.asarray(x)).sum()) for x in jax.tree.leaves(result))
        del prepared, result  # Freeing them must not fall into the next measurement.
        answer = {"seconds": seconds, "checksum": checksum, "peak_bytes": task.peak_bytes}
        print(json.dumps(answer | machine), flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--install", action="store_true")
    parser.add_argument("--without", help="the name of an extra to switch off")
    args = parser.parse_args()
    if args.without:
        from pmap_compat._jax import extras, private_names  # noqa: F401  # The table declares them.

        next(extra for extra in extras.ALL if extra.name == args.without).on = False
    if args.install:
        import pmap_compat

        pmap_compat.install()
    serve()
