"""What each speed-up earns: the time of some work without that extra, over its time with it.

python -m benchmarks.extras
"""

from __future__ import annotations

import sys

from benchmarks.speed import Case, measure
from benchmarks.worker import Worker

ROUNDS = 11
WORK = {
    "call-cache": "fed_back",
    "shard-access": "unreplicate",
    "batched-transfers": "numpy_inputs",
    "combined-reductions": "mean_of_tree",
    "host-gather": "jit_on_outputs",
}


def main() -> None:
    for extra, workload in WORK.items():
        with (
            Worker(sys.executable, install=True) as full,
            Worker(sys.executable, install=True, without=extra) as reduced,
        ):
            case = Case(extra, workload, "install", "install without")
            result = measure(case, {"current": full, "without": reduced}, ROUNDS)
        low, median, high = result["engines"]["without"]["ratio"]
        print(f"{workload} without {extra}: {median:.2f} ({low:.2f}-{high:.2f}) x", flush=True)


if __name__ == "__main__":
    main()
