"""A training step written for 8 devices, on one, beside hand-written `jit` and accumulation.

    python -m benchmarks.turns [--scale N] [--rounds N] [--plot FILE]

It runs on the first device of any platform. The contenders alternate in one process, and a time is
the median over the rounds. Peak memory is the compiler's sum of arguments, results and temporaries.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pmap_compat import pmap

ROWS = 8
LIMITS = (1, 2, 4, 8)
JIT, ACCUMULATION = "jit, whole batch", "hand-written accumulation"


class Model(NamedTuple):
    name: str
    loss: Callable[[Any, jax.Array], jax.Array]
    weights: list[tuple[int, ...]]  # the shapes of one layer
    batch: tuple[int, ...]  # the shape of one row
    layers: int = 4


class Figures(NamedTuple):
    seconds: float
    peak_bytes: int


def convolutional_loss(layers: Any, x: jax.Array) -> jax.Array:
    for (kernel,) in layers:
        form = "NHWC", "HWIO", "NHWC"
        x += jnp.tanh(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=form))
    return (x**2).mean()


def transformer_loss(layers: Any, x: jax.Array) -> jax.Array:
    for attend, mix, up, down in layers:
        heads = (jax.nn.standardize(x) @ attend).reshape(*x.shape[:2], 3, 4, -1)
        x += jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2)).reshape(x.shape) @ mix
        x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
    return (x**2).mean()


def models(scale: int) -> list[Model]:
    c, d = 16 * scale, 64 * scale
    block: list[tuple[int, ...]] = [(d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)]
    return [
        Model("convolutional", convolutional_loss, [(3, 3, c, c)], (4 * scale, 32, 32, c)),
        Model("transformer", transformer_loss, block, (4 * scale, 128, d), layers=2),
    ]


def update(weights: Any, grads: Any) -> Any:
    return jax.tree.map(lambda w, g: w - 0.01 * g, weights, grads)


def mapped_step(model: Model, rows_at_once: int | None) -> Any:
    def step(weights: Any, x: jax.Array) -> Any:
        return update(weights, lax.pmean(jax.grad(model.loss)(weights, x), "rows"))

    device = jax.local_devices()[:1]
    return pmap(step, "rows", devices=device, oversubscribe=True, rows_at_once=rows_at_once)


def contenders(model: Model) -> dict[str, Any]:
    def whole(weights: Any, x: jax.Array) -> Any:
        return update(weights, jax.grad(model.loss)(weights, lax.collapse(x, 0, 2)))

    def accumulated(weights: Any, x: jax.Array) -> Any:
        def add(total: Any, row: jax.Array) -> tuple[Any, None]:
            grads = jax.grad(model.loss)(weights, row)
            return jax.tree.map(lambda t, g: t + g / ROWS, total, grads), None

        return update(weights, lax.scan(add, jax.tree.map(jnp.zeros_like, weights), x)[0])

    ours = {f"rows_at_once={limit}": mapped_step(model, limit) for limit in LIMITS}
    return {JIT: jax.jit(whole), ACCUMULATION: jax.jit(accumulated), **ours}


def measure(model: Model, rounds: int) -> dict[str, Figures]:
    rng = np.random.default_rng(0)

    def normal(shape: tuple[int, ...], spread: float) -> jax.Array:
        return jnp.asarray(rng.normal(0, spread, shape), np.float32)

    weights = [[normal(shape, 0.05) for shape in model.weights] for _ in range(model.layers)]
    replicated = jax.tree.map(lambda w: jnp.stack([w] * ROWS), weights)
    x, runs, changes = normal((ROWS, *model.batch), 1), {}, []
    for name, step in contenders(model).items():
        state = weights if name in (JIT, ACCUMULATION) else replicated
        runs[name] = step.lower(state, x).compile(), state
        changes.append(np.abs(np.asarray(runs[name][0](state, x)[0][0]) - state[0][0]).mean())
    np.testing.assert_allclose(changes, float(changes[0]), rtol=0.02)  # TF32 has three digits.
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, (compiled, state) in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(compiled(state, x))
            seconds[name].append(time.perf_counter() - start)
    return {name: Figures(statistics.median(seconds[name]), peak(runs[name][0])) for name in runs}


def peak(compiled: jax.stages.Compiled) -> int:
    use: Any = compiled.memory_analysis()
    return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes


def seconds_to_compile(model: Model, rows: int) -> float:
    def stacked(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *shape), np.float32)

    weights = [list(map(stacked, model.weights))] * model.layers
    start = time.perf_counter()
    mapped_step(model, 1).lower(weights, stacked(model.batch)).compile()
    return time.perf_counter() - start


def report(name: str, figures: dict[str, Figures]) -> None:
    print(f"\n| {name} | ms | MiB | Time / accumulation's | Memory / accumulation's |")
    print("| --- | --- | --- | --- | --- |")
    base = figures[ACCUMULATION]
    for label, (seconds, size) in figures.items():
        ratios = f"{seconds / base.seconds:.2f} | {size / base.peak_bytes:.2f}"
        print(f"| {label} | {seconds * 1e3:.1f} | {size / 2**20:.0f} | {ratios} |", flush=True)


def draw(results: dict[str, dict[str, Figures]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # The tables need no plotting library.

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    for axes, field in zip(figure.subplots(1, 2), ("peak_bytes", "seconds")):
        for name, figures in results.items():
            base = getattr(figures[ACCUMULATION], field)
            ratios = [getattr(figures[f"rows_at_once={k}"], field) / base for k in LIMITS]
            (line,) = axes.plot(LIMITS, ratios, "o-", label=name)
            whole = getattr(figures[JIT], field) / base
            axes.axhline(whole, color=line.get_color(), linestyle=":", label=f"{name}: {JIT}")
        axes.axhline(1, color="grey", linewidth=1)
        axes.set(xlabel="rows_at_once", xticks=LIMITS, ylim=(0, None))
        axes.set_ylabel(f"{'time' if field == 'seconds' else 'peak memory'} / accumulation's")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, help="multiplies widths and batches (CPU: 1, else 4)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="draw memory and time against rows_at_once")
    args, device = parser.parse_args(), jax.local_devices()[0]
    title = f"{ROWS} rows on one {device.device_kind}, JAX {jax.__version__}"
    print(title)
    chosen, results = models(args.scale or (1 if device.platform == "cpu" else 4)), {}
    for model in chosen:
        results[model.name] = measure(model, args.rounds)
        report(model.name, results[model.name])
    few, many = (seconds_to_compile(chosen[-1], rows) for rows in (ROWS, 512))
    print(f"\nCompiling the transformer's step: {few:.2f} s for {ROWS} rows, {many:.2f} s for 512.")
    if args.plot:
        draw(results, title, args.plot)


if __name__ == "__main__":
    main()
