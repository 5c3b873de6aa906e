"""Time pmap_compat beside the legacy engine, stock `jax.pmap` and a hand-written `shard_map`.

    python -m benchmarks.speed --legacy PYTHON [--rounds N] [--only PART,...] [--out FOLDER]
    python -m benchmarks.speed --platform cuda

Without `--legacy`, stock `jax.pmap` is the reference, and cases that need 8 devices are left out.
The engines take turns within each round, and a ratio is the median of the rounds' own ratios.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.worker import Worker


class Case(NamedTuple):
    label: str
    workload: str
    reference: str
    engines: str
    target: float | None = None
    ours: str = "compat"
    rounds: int = 25  # fewer for a slow case, more for one that is noisy beside its target


def _unedited(label: str, workload: str, target: float | None = None, rounds: int = 25) -> Case:
    """The same code on the legacy engine, on stock JAX and under `install()`."""
    return Case(label, workload, "legacy", "legacy stock install", target, "install", rounds)


_ALL = "legacy stock compat floor"
_WITH_RUNTIME = "legacy compat runtime"
_NO_STOCK = "legacy install"  # So many pending collectives deadlock stock JAX before 0.12.
CASES = [
    Case("warm call, 1 device, 1 leaf", "one_leaf", "floor", _ALL, 1.25),
    Case("warm call, fed-back state", "fed_back", "floor", _ALL, 1.10),
    Case("alternating signatures", "alternating", "floor", _ALL, rounds=11),
    Case("static and keyword arguments", "static_and_keyword", "floor", _ALL, rounds=11),
    Case("a Python scalar argument", "scalar_argument", "legacy", "legacy stock compat", rounds=11),
    Case("NumPy inputs", "numpy_inputs", "legacy", f"{_WITH_RUNTIME} stock", 1.25, rounds=75),
    Case("inputs on one device", "one_device_inputs", "legacy", "legacy stock compat", rounds=11),
    Case("inputs on reversed devices", "reversed_inputs", "legacy", _WITH_RUNTIME, 1.2, rounds=75),
    Case("pmap(f)(x) built anew", "wrapped_anew", "legacy", "legacy stock compat", rounds=11),
    Case("pmean of the tree", "mean_of_tree", "legacy", "legacy stock compat", 0.5, rounds=15),
    Case("replicate", "replicate", "legacy", "legacy stock compat", 0.40, rounds=11),
    Case("unreplicate", "unreplicate", "legacy", _WITH_RUNTIME, 0.33, rounds=75),
    _unedited("x[0]", "unreplicate", 1.0, rounds=11),
    Case("x[-1]", "last_row", "legacy", _NO_STOCK, 0.5, "install", rounds=15),
    _unedited("x[:, 0]", "first_column", rounds=11),
    _unedited("a jit call on outputs", "jit_on_outputs", 1.0),
    Case("jnp.mean of each output", "mean_of_outputs", "legacy", _NO_STOCK, 1.0, "install"),
    _unedited("device_get of outputs", "device_get", rounds=11),
    Case("first call", "first_call", "legacy", "legacy stock compat", 1.0, rounds=9),
    Case("training loop, small model", "small_loop", "legacy", f"{_ALL} jit", 0.45, rounds=9),
    Case("training loop, large model", "large_loop", "legacy", f"{_ALL} jit", 1.0, rounds=7),
    _unedited("training loop, Flax and Optax", "flax_loop", rounds=11),
    Case("nested", "nested", "floor", "legacy compat floor", 1.15, rounds=15),
    Case(
        "nested, against a split result", "nested_against_split", "floor", "compat floor", rounds=11
    ),
    Case("oversubscribed", "oversubscribed", "floor", "compat floor", 1.15, rounds=15),
]


def without_legacy(cases: list[Case]) -> list[Case]:
    def against_stock(case: Case) -> Case:
        reference = case.reference.replace("legacy", "stock")
        others = [name for name in case.engines.split() if name not in ("legacy", "stock")]
        engines = " ".join(["stock", *others])
        return case._replace(engines=engines, reference=reference, target=None)

    return [against_stock(c) for c in cases if not c.workload.startswith(("nested", "reversed"))]


def quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, n=4, method="inclusive")


def ratios(own: list[dict[str, Any]], other: list[dict[str, Any]]) -> list[float]:
    return quartiles([a["seconds"] / b["seconds"] for a, b in zip(own, other)])


def show_progress(text: str) -> None:
    if sys.stderr.isatty():  # In a log, the line that ends each case is progress enough.
        print(f"\r{text}\033[K", end="", file=sys.stderr)


def measure(case: Case, workers: dict[str, Worker], rounds: int) -> dict[str, Any]:
    engines = case.engines.split()
    answers: dict[str, list[dict[str, Any]]] = {engine: [] for engine in engines}
    for number in range(rounds):
        show_progress(f"{case.label}: round {number + 1} of {rounds}")
        turn = number % len(engines)
        for engine in engines[turn:] + engines[:turn]:
            worker = workers.get(engine, workers["current"])
            answers[engine].append(worker.measure(case.workload, engine))
    show_progress("")
    reference = answers[case.reference]
    measured = {}
    for engine, own in answers.items():
        pairs = zip(own, reference)
        if not all(math.isclose(a["checksum"], b["checksum"], rel_tol=1e-4) for a, b in pairs):
            sys.exit(f"{case.label}: {engine} computed other values than {case.reference}")
        measured[engine] = {
            "jax": own[0]["jax"],
            "devices": own[0]["devices"],
            "seconds": quartiles([answer["seconds"] for answer in own]),
            "ratio": ratios(own, reference),
            "peak_bytes": own[0]["peak_bytes"],
        }
        if "legacy" in answers:
            measured[engine]["ratio_to_legacy"] = ratios(own, answers["legacy"])[1]
    return case._asdict() | {"engines": measured}


def summary(result: dict[str, Any]) -> str:
    engines = result["engines"]
    low, median, high = engines[result["ours"]]["ratio"]
    line = f"{result['label']:32} {median:5.2f} ({low:.2f}-{high:.2f}) x {result['reference']:6}"
    if result["target"]:
        line += f" {'within' if median <= result['target'] else 'ABOVE'} {result['target']:.2f}"
    times = (f"{name} {own['seconds'][1] * 1e3:.3g}" for name, own in engines.items())
    line = f"{line:72} ms: {', '.join(times)}"
    if runtime := engines.get("runtime"):
        line += f"; the runtime alone {runtime['ratio'][1]:.2f} x"
    if peak := engines[result["ours"]]["peak_bytes"]:
        line += f"; peak memory {peak / engines[result['reference']]['peak_bytes']:.2f} x"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--legacy", help="an interpreter with JAX 0.7.2")
    parser.add_argument("--platform", default="cpu", help="as in JAX_PLATFORMS")
    parser.add_argument("--rounds", type=int, help="in place of each case's own number")
    parser.add_argument("--only", default="", help="comma-separated parts of workload names")
    parser.add_argument("--out", type=Path, help="a folder for the JSON and the chart")
    args = parser.parse_args()
    results = []
    with contextlib.ExitStack() as stack:

        def start(python: str, install: bool = False) -> Worker:
            return stack.enter_context(Worker(python, install=install, platform=args.platform))

        workers = {"current": start(sys.executable), "install": start(sys.executable, True)}
        if args.legacy:
            workers["legacy"] = start(args.legacy)
        for case in CASES if args.legacy else without_legacy(CASES):
            if any(part in case.workload for part in args.only.split(",")):
                results.append(measure(case, workers, args.rounds or case.rounds))
                print(summary(results[-1]), flush=True)
    if args.out:
        version = results[0]["engines"][results[0]["ours"]]["jax"]
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / f"speed-{version}.json").write_text(json.dumps(results, indent=1) + "\n")
        if args.legacy:
            from benchmarks import chart

            chart.draw(results, version, args.out / f"speed-{version}.png")


if __name__ == "__main__":
    main()
