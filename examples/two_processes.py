"""Linear regression on 2 processes of 2 CPU devices, which this one command starts.

    python examples/two_processes.py [--processes N] [--devices N]

Each process feeds its own rows and gets its own rows back; `pmean` spans them all.
"""

import argparse
import functools
import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np
from jax import lax

from pmap_compat import pmap, replicate, shard, to_global, unreplicate

TIME_LIMIT = 120
TRUE_WEIGHTS = np.float32([2, -3, 0.5])


@functools.partial(pmap, axis_name="batch", donate_argnums=0)
def train_step(weights, x, y):
    loss, grads = jax.value_and_grad(lambda w: ((x @ w - y) ** 2).mean())(weights)
    return weights - 0.1 * lax.pmean(grads, "batch"), loss


def train():
    rng, weights = np.random.default_rng(0), replicate(np.zeros(3, np.float32))
    for _ in range(40):
        x = rng.normal(size=(64, 3)).astype(np.float32)
        y = x @ TRUE_WEIGHTS + rng.normal(0, 0.1, 64).astype(np.float32)
        mine = [np.split(data, jax.process_count())[jax.process_index()] for data in (x, y)]
        weights, losses = train_step(weights, *shard(mine))

    loss = float(jax.jit(lambda every: every.mean())(to_global(losses)))  # on every process
    if jax.process_index() == 0:  # unreplicate needs nothing from the others
        print(f"processes: {jax.process_count()}, devices: {jax.device_count()}")
        print(f"loss {loss:.4f}")
        print("weights", *(f"{w:.4f}" for w in np.asarray(unreplicate(weights))))


def launch(processes, devices):
    """Start the workers on this machine, and end them all if one fails or time runs out."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--xla_force_host_platform_device_count={devices}"
    env = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, __file__, f"--processes={processes}", f"--port={port}"]
    workers = [subprocess.Popen([*command, f"--worker={i}"], env=env) for i in range(processes)]
    deadline = time.monotonic() + TIME_LIMIT
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            if time.monotonic() > deadline:
                sys.exit(f"the workers did not finish in {TIME_LIMIT} seconds")
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
    sys.exit(any(codes))


def join(worker, processes, port):
    # Gloo listens on the host name's address, and JAX has no option to keep it on loopback. On a
    # real cluster, this whole function is just jax.distributed.initialize().
    from jaxlib import _jax

    loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = loopback
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        coordinator_bind_address=f"127.0.0.1:{port}",
        num_processes=processes,
        process_id=worker,
        cluster_detection_method="deactivate",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--devices", type=int, default=2, help="per process")
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker is None:
        launch(args.processes, args.devices)
    join(args.worker, args.processes, args.port)
    train()


if __name__ == "__main__":
    main()
