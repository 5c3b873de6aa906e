"""A few JAX processes on loopback, each running the same module."""

import contextlib
import faulthandler
import functools
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Finished(NamedTuple):
    status: int | None  # None if it had to be ended
    output: str


def launch(module, *arguments, processes=2, devices=2, seconds=180, python=sys.executable, env=()):
    """Run `python -m module arguments...` once per process. Each must call `join` first."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    defaults = {
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        "JAX_PLATFORMS": "cpu",
    }
    env = os.environ | defaults | dict(env)
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in range(processes):
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            worker = subprocess.Popen(
                [python, "-u", "-m", module, *arguments],
                env=env | {"CLUSTER": f"{rank} {processes} {port} {seconds}"},
                cwd=Path(__file__).parents[2],
                stdout=log,
                stderr=log,
            )
            stack.callback(worker.wait)
            stack.callback(worker.kill)
            workers.append((worker, log))
        deadline = time.monotonic() + seconds
        for worker, log in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(max(0, deadline - time.monotonic()))
            log.seek(0)
        return [Finished(worker.poll(), log.read()) for worker, log in workers]


def join(**options):
    import jax
    from jaxlib import _jax

    rank, processes, port, seconds = map(int, os.environ["CLUSTER"].split())
    faulthandler.dump_traceback_later(seconds + 5, exit=True)  # in case the launcher is gone
    # Gloo would listen on the host name's address.
    loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = loopback
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        coordinator_bind_address=f"127.0.0.1:{port}",
        num_processes=processes,
        process_id=rank,
        cluster_detection_method="deactivate",
        **options,
    )
