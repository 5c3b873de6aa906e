"""The work that is timed. Each function sets up one engine and returns a `Task`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pmap_compat
from benchmarks.engines import Automatic, Floor, Runtime, rows_on

DEVICES, LEAVES = min(8, jax.device_count()), 100


class Task(NamedTuple):
    run: Callable[[Any], Any]  # timed, together with waiting for its result
    prepare: Callable[[], Any] = lambda: None  # not timed; its result goes to `run`
    operations: int = 1
    peak_bytes: int | None = None


def host_tree(*rows: int, leaves: int = LEAVES) -> dict[str, np.ndarray]:
    return {f"p{i}": np.full((*rows, 16, 16), i, np.float32) for i in range(leaves)}


def increment(tree: Any) -> Any:
    return jax.tree.map(lambda x: x + 1, tree)


def _repeated(step: Callable[[Any], Any], start: Any, times: int, feed_back: bool = True) -> Task:
    def run(_: None) -> Any:
        state = start
        for _ in range(times):
            state = step(state if feed_back else start)
        return state

    return Task(run, operations=times)


def one_leaf(engine: Any) -> Task:
    step = engine.pmap(lambda x: x + 1, 1)
    return _repeated(step, step(np.zeros((1, 4), np.float32)), 3000)


def fed_back(engine: Any, leaves: int = LEAVES, rows: int = DEVICES) -> Task:
    step = engine.pmap(increment, rows)
    return _repeated(step, step(host_tree(rows, leaves=leaves)), 30)


def _on_inputs_elsewhere(engine: Any, tree: Any) -> Task:
    step = engine.pmap(increment, DEVICES)
    if isinstance(engine, Runtime):
        send = engine.sender(tree, DEVICES)
        return _repeated(lambda _: step(send()), tree, 10, feed_back=False)
    return _repeated(step, tree, 10, feed_back=False)


def numpy_inputs(engine: Any) -> Task:
    return _on_inputs_elsewhere(engine, host_tree(DEVICES))


def one_device_inputs(engine: Any) -> Task:
    tree = jax.tree.map(jnp.asarray, host_tree(DEVICES))
    return _repeated(engine.pmap(increment, DEVICES), tree, 3, feed_back=False)


def reversed_inputs(engine: Any) -> Task:
    maker = pmap_compat.pmap(increment, devices=jax.devices()[::-1])  # On 0.7.2, legacy's own.
    return _on_inputs_elsewhere(engine, maker(host_tree(DEVICES)))


def alternating(engine: Any) -> Task:
    step = engine.pmap(increment, DEVICES)
    pair = step(host_tree(DEVICES)), step(host_tree(DEVICES, 2))
    return _repeated(lambda both: (step(both[1]), step(both[0])), pair, 15)._replace(operations=30)


def static_and_keyword(engine: Any) -> Task:
    def scaled(tree: Any, factor: int, *, offset: Any) -> Any:
        return jax.tree.map(lambda x: x * factor + offset, tree)

    step = engine.pmap(scaled, DEVICES, static_broadcasted_argnums=(1,))
    offset = engine.pmap(increment, DEVICES)(np.zeros(DEVICES, np.float32))
    start = step(host_tree(DEVICES), 1, offset=offset)
    return _repeated(lambda tree: step(tree, 1, offset=offset), start, 30)


def wrapped_anew(engine: Any) -> Task:
    start = engine.pmap(increment, DEVICES)(host_tree(DEVICES))
    return _repeated(lambda tree: engine.pmap(increment, DEVICES)(tree), start, 15)


def replicate(engine: Any, leaves: int = LEAVES, rows: int = DEVICES) -> Task:
    tree = jax.tree.map(jnp.asarray, host_tree(leaves=leaves))
    return Task(lambda _: engine.replicate(tree, rows))


def unreplicate(engine: Any, leaves: int = LEAVES, rows: int = DEVICES) -> Task:
    step = engine.pmap(increment, rows)
    state = step(host_tree(rows, leaves=leaves))
    return Task(engine.unreplicate, prepare=lambda: step(state))  # An array caches its shards.


def _on_outputs(engine: Any, use: Callable[[Any], Any]) -> Task:
    step = engine.pmap(increment, DEVICES)
    state = step(host_tree(DEVICES))
    return Task(use, prepare=lambda: step(state))  # An array caches its shards and its host copy.


def jit_on_outputs(engine: Any) -> Task:
    return _on_outputs(engine, jax.jit(increment))


def mean_of_outputs(engine: Any) -> Task:
    return _on_outputs(engine, functools.partial(jax.tree.map, jnp.mean))


def last_row(engine: Any) -> Task:
    return _on_outputs(engine, functools.partial(jax.tree.map, lambda x: x[-1]))


def first_column(engine: Any) -> Task:
    return _on_outputs(engine, functools.partial(jax.tree.map, lambda x: x[:, 0]))


def device_get(engine: Any) -> Task:
    return _on_outputs(engine, jax.device_get)


def scalar_argument(engine: Any) -> Task:
    def scaled(tree: Any, rate: Any) -> Any:
        return jax.tree.map(lambda x: x * rate, tree)

    step = engine.pmap(scaled, DEVICES, in_axes=(0, None))
    return _repeated(lambda tree: step(tree, 1.0), step(host_tree(DEVICES), 1.0), 30)


def mean_of_tree(engine: Any) -> Task:
    step = engine.pmap(lambda tree: lax.pmean(tree, "i"), DEVICES)
    return _repeated(step, step(host_tree(DEVICES)), 5)


def _model(layers: int, width: int, batch: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        return rng.normal(0, width**-0.5, shape).astype(np.float32)

    params = [{"w": draw(width, width), "b": draw(width)} for _ in range(layers)]
    return params, (draw(DEVICES, batch, width), draw(DEVICES, batch, width))


def _train_step(params: Any, batch: Any, average: Callable[[Any], Any]) -> Any:
    def loss(params: Any) -> Any:
        x, y = batch
        for layer in params:
            x = x + jnp.tanh(x @ layer["w"] + layer["b"]) / len(params)
        return jnp.mean((x - y) ** 2)

    value, grads = average(jax.value_and_grad(loss)(params))
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), {"loss": value}


_pmean = functools.partial(lax.pmean, axis_name="i")


def first_call(engine: Any) -> Task:
    params, batch = _model(LEAVES // 2, 16, 4)
    stacked = jax.tree.map(lambda x: np.stack([x] * DEVICES), params)
    scales = itertools.count(1)

    def wrap() -> Any:
        # A new constant each time, or a compilation cache would answer.
        scale = 1 + next(scales) * 2.0**-22
        return engine.pmap(lambda p, b: _train_step(p, (b[0] * scale, b[1]), _pmean), DEVICES)

    # The function outlives the timing, which would otherwise include freeing its executable.
    return Task(lambda fresh: fresh(stacked, batch), prepare=wrap)


def first_increment(engine: Any, leaves: int = LEAVES, rows: int = DEVICES) -> Task:
    tree, steps = host_tree(rows, leaves=leaves), itertools.count(1)

    def wrap() -> Any:
        step = next(steps)
        return engine.pmap(lambda tree: jax.tree.map(lambda x: x + step, tree), rows)

    return Task(lambda fresh: fresh(tree), prepare=wrap)


def _loop(engine: Any, layers: int, width: int, batch_size: int, steps: int) -> Task:
    params, batch = _model(layers, width, batch_size)
    if isinstance(engine, Automatic):
        rows = rows_on(DEVICES)
        whole = NamedSharding(rows.mesh, P())
        plain = functools.partial(_train_step, average=lambda x: x)
        step = jax.jit(plain, in_shardings=(whole, rows), out_shardings=whole, donate_argnums=0)
        start, read = (lambda: jax.device_put(params, whole)), (lambda tree: tree)
    else:
        mapped = functools.partial(_train_step, average=_pmean)
        step = engine.pmap(mapped, DEVICES, donate_argnums=(0,))
        start, read = (lambda: engine.replicate(params, DEVICES)), engine.unreplicate

    def run(state: Any) -> Any:
        for number in range(steps):
            state, metrics = step(state, batch)
            loss = float(read(metrics)["loss"])
            if number % 10 == 9:
                saved = jax.tree.map(np.array, read(state))
        return loss, saved

    return Task(run, prepare=start, operations=steps)


def small_loop(engine: Any) -> Task:
    return _loop(engine, LEAVES // 2, 16, 4, steps=20)


def large_loop(engine: Any) -> Task:
    return _loop(engine, 4, 512, 128, steps=10)


def flax_loop(engine: Any) -> Task:
    import optax
    from flax import linen
    from flax.training.train_state import TrainState

    layers, (x, y) = _model(8, 64, 16)
    model = linen.Sequential([f for _ in layers for f in (linen.Dense(64), linen.tanh)])
    params = {f"layers_{2 * i}": {"kernel": p["w"], "bias": p["b"]} for i, p in enumerate(layers)}
    start = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-4))

    def train(state: Any, x: Any, y: Any) -> Any:
        def loss(params: Any) -> Any:
            return optax.l2_loss(state.apply_fn({"params": params}, x), y).mean()

        value, grads = _pmean(jax.value_and_grad(loss)(state.params))
        return state.apply_gradients(grads=grads), value

    step = engine.pmap(train, DEVICES, donate_argnums=(0,))

    def run(state: Any) -> Any:
        for _ in range(20):
            state, loss = step(state, x, y)
            logged = float(loss[0])
        return logged

    return Task(run, prepare=lambda: engine.replicate(start, DEVICES), operations=20)


def _peak_bytes(function: Any, *args: Any) -> int:
    use = function.lower(*args).compile().memory_analysis()
    return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes


def _layer(x: Any) -> Any:
    return jnp.tanh(x @ x / len(x))


def _nested(engine: Any, split_result: bool) -> Task:
    def inner(x: Any) -> Any:
        return _layer(x) + lax.pmean(x, "j") - lax.pmean(x, "i")

    if isinstance(engine, Floor):
        spec = P("i", "j") if split_result else P("i")

        def per_device(x: Any) -> Any:
            if split_result:
                return inner(x[0, 0])[None, None]
            return lax.all_gather(inner(x[0, lax.axis_index("j")]), "j")[None]

        mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("i", "j"))
        specs = {"in_specs": spec, "out_specs": spec, "check_vma": False}
        step = jax.jit(jax.shard_map(per_device, mesh=mesh, **specs))
    else:
        step = pmap_compat.pmap(pmap_compat.pmap(inner, "j"), "i")
    start = step(np.ones((2, 4, 128, 128), np.float32))
    return _repeated(step, start, 30)._replace(peak_bytes=_peak_bytes(step, start))


def nested(engine: Any) -> Task:
    """Both give each outer row whole on its devices, as the legacy engine did."""
    return _nested(engine, split_result=False)


def nested_against_split(engine: Any) -> Task:
    """The hand-written one leaves its result split over both axes, and so skips a gather."""
    return _nested(engine, split_result=True)


def oversubscribed(engine: Any) -> Task:
    if isinstance(engine, Floor):
        specs = {"in_specs": P("i"), "out_specs": P("i")}
        step = jax.jit(jax.shard_map(jax.vmap(_layer), mesh=rows_on(DEVICES).mesh, **specs))
    else:
        step = engine.pmap(_layer, DEVICES, oversubscribe=True)
    start = step(np.ones((256, 32, 32), np.float32))
    return _repeated(step, start, 60)._replace(peak_bytes=_peak_bytes(step, start))


def every_row(engine: Any, scale: int) -> Task:
    """Iterating over an oversubscribed output of a new shape, as a user of `install()` does."""
    step, widths = engine.pmap(increment, DEVICES, oversubscribe=True), itertools.count(1)

    def rows(output: Any) -> Any:
        with pmap_compat.install():
            return list(output)

    return Task(rows, prepare=lambda: step(np.ones((80 * scale, next(widths)), np.float32)))


def branch_on_weights(engine: Any, scale: int) -> Task:
    def body(w: Any, x: Any) -> Any:
        return lax.cond(x[0] > 0, lambda: w @ x, lambda: x @ w)

    step = engine.pmap(body, DEVICES, in_axes=(None, 0), oversubscribe=True)
    w, x = jnp.ones((512, 512)), np.linspace(-1, 1, 80 * scale * 512, dtype="f").reshape(-1, 512)
    return Task(lambda _: step(w, x), peak_bytes=_peak_bytes(step, w, x))


def gather_in_groups(engine: Any, scale: int) -> Task:
    x = np.ones(800 * scale, np.float32)
    groups = np.arange(len(x)).reshape(2, -1).tolist()

    def body(x: Any) -> Any:
        return lax.all_gather(x, "i", axis_index_groups=groups)[-1]

    step = engine.pmap(body, DEVICES, oversubscribe=True)
    return Task(lambda _: step(x), peak_bytes=_peak_bytes(step, x))


def jitted_layers(engine: Any, scale: int) -> Task:
    """The first call of a model whose layer is a `jit` that holds a collective."""
    x, rates = np.ones((DEVICES, 16, 16), np.float32), itertools.count(1)

    def wrap() -> Any:
        rate = next(rates)
        layer = jax.jit(lambda x: _layer(x) - rate * _pmean(x))
        return engine.pmap(
            lambda x: functools.reduce(lambda h, _: layer(h), range(10 * scale), x), DEVICES
        )

    return Task(lambda fresh: fresh(x), prepare=wrap)
