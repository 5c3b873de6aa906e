"""How time grows with the number of leaves and of devices, beside a hand-written `shard_map`.

python -m benchmarks.growth
"""

from __future__ import annotations

import statistics
import sys

from benchmarks.worker import Worker

ROUNDS = 3
WORK = ["fed_back", "first_increment", "replicate", "unreplicate"]
SHARED_DEVICES = {
    "every_row": "80 to 800 rows",
    "branch_on_weights": "80 to 800 rows",
    "gather_in_groups": "800 to 8,000 rows",
    "jitted_layers": "10 to 100 layers",
}


def factor(workload: str, engine: str, small: Worker, large: Worker, **grown: int) -> float:
    def ratio() -> float:
        base = small.measure(workload, engine)["seconds"]
        return large.measure(workload, engine, **grown)["seconds"] / base

    return statistics.median(ratio() for _ in range(ROUNDS))


def growth(worker: Worker, workload: str) -> str:
    pairs = [[worker.measure(workload, "compat", scale=n) for n in (1, 10)] for _ in range(ROUNDS)]
    time = statistics.median(large["seconds"] / small["seconds"] for small, large in pairs)
    small, large = (answer["peak_bytes"] for answer in pairs[0])
    return f"time {time:5.1f} x" + (
        f", memory {large / small:.1f} x ({large:,} bytes)" if small else ""
    )


def main() -> None:
    with Worker(sys.executable) as eight, Worker(sys.executable, devices=64) as many:
        for label, large, grown in [
            ("10 x the leaves", eight, {"leaves": 1000}),
            ("8 x the devices", many, {"rows": 64}),
        ]:
            for workload in WORK:
                ours, floor = (
                    factor(workload, e, eight, large, **grown) for e in ("compat", "floor")
                )
                print(f"{label}: {workload:16} {ours:5.1f} x (floor {floor:.1f} x)", flush=True)
        for workload, job in SHARED_DEVICES.items():
            print(f"{job}: {workload:16} {growth(eight, workload)}", flush=True)


if __name__ == "__main__":
    main()
