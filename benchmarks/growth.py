"""How time grows with the number of leaves and of devices, beside a hand-written `shard_map`.

python -m benchmarks.growth
"""

from __future__ import annotations

import statistics
import sys

from benchmarks.worker import Worker

ROUNDS = 5
WORK = ["fed_back", "first_increment", "replicate", "unreplicate"]


def factor(workload: str, engine: str, small: Worker, large: Worker, **grown: int) -> float:
    def ratio() -> float:
        base = small.measure(workload, engine)["seconds"]
        return large.measure(workload, engine, **grown)["seconds"] / base

    return statistics.median(ratio() for _ in range(ROUNDS))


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


if __name__ == "__main__":
    main()
