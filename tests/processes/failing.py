"""Process 1 fails between two collectives, in the way named on the command line."""

import os
import signal
import sys

import jax

from pmap_compat import pmap
from tests.processes import cluster
from tests.support import plus_total, ramp

if __name__ == "__main__":
    cluster.join(heartbeat_timeout_seconds=5, shutdown_timeout_seconds=5)
    f, rows = pmap(plus_total, "i"), jax.local_device_count()
    f(ramp(rows)).block_until_ready()
    if jax.process_index() == 1:
        if sys.argv[1] == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        rows += 1
    print("result", f(ramp(rows)))
