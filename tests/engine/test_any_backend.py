"""What has to hold on the default backend with any number of devices, one GPU included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Format, Layout

import pmap_compat
from pmap_compat import pmap, replicate, shard, unreplicate, unshard
from tests.support import assert_close, identity, needs_our_engine, plus_total, pointers, ramp

pytestmark = needs_our_engine
ROWS = jax.local_device_count()
PLACES = {
    "host": identity,
    "uncommitted": jnp.asarray,
    "last device": lambda x: jax.device_put(x, jax.devices()[-1]),
    "cpu": lambda x: jax.device_put(x, jax.devices("cpu")[0]),
    "cpu rows": lambda x: pmap(identity, backend="cpu", oversubscribe=True)(x),
    "rows": lambda x: pmap(identity)(x),
    "pinned": lambda x: in_pinned_memory(pmap(identity)(x)),
    "column-major": lambda x: column_major(pmap(identity)(x)),
}


def in_pinned_memory(x):
    return jax.device_put(x, x.sharding.with_memory_kind("pinned_host"))


def column_major(x):
    return jax.device_put(x, Format(Layout((0, 2, 1)), x.sharding))


def platforms(x):
    return {device.platform for device in x.devices()}


@pytest.mark.parametrize("backend", [None, "cpu"])
@pytest.mark.parametrize("place", PLACES)
def test_an_input_is_fetched_from_anywhere_also_by_a_warm_call(place, backend):
    x, f = ramp(ROWS, 2, 3), pmap(lambda v: plus_total(v), "i", backend=backend)
    f(f(x))
    for scale in (1, 2):
        got = f(PLACES[place](scale * x))
        assert_close(got, scale * (x + x.sum(0)))
        assert platforms(got) == {backend or jax.default_backend()}


@pytest.mark.parametrize("place", PLACES)
def test_the_helpers_take_an_array_from_anywhere(place):
    x = ramp(ROWS, 2, 3)
    placed = PLACES[place](x)
    assert_close([unreplicate(placed), unshard(shard(placed))], [x[0], x])
    assert_close(replicate(placed), np.stack([x] * ROWS))
    assert platforms(replicate(placed)) == {jax.default_backend()}


def test_a_batch_in_pinned_memory_is_sharded_into_device_memory():
    rows = shard(in_pinned_memory(unshard(pmap(identity)(ramp(ROWS, 2)))))
    assert rows.sharding == replicate(0).sharding
    assert_close(rows, ramp(ROWS, 2))


def test_donating_replicas_reuses_their_buffers_and_spares_the_source():
    source = jnp.arange(4.0)
    state, step = replicate(source), pmap(lambda w: w + 1, donate_argnums=0)
    row, addresses = unreplicate(state), pointers(state)
    for _ in range(3):
        old, state = state, step(state)
        assert old.is_deleted()
    assert pointers(state) == addresses
    assert_close([source, row, unreplicate(state, check=True) - 3], [np.arange(4.0)] * 3)


def test_donating_a_host_batch_leaves_it_unchanged():
    batch, step = ramp(ROWS, 4096), pmap(lambda x: x * 2, donate_argnums=0)
    results = [step(batch) for _ in range(3)]
    assert_close([batch, *results], [ramp(ROWS, 4096)] + [2 * ramp(ROWS, 4096)] * 3)


def test_more_rows_than_devices_nest_communicate_and_differentiate():
    def total(x):
        inner = pmap(lambda v: v * lax.pmean(v, ("i", "j")), "j", oversubscribe=True)
        return pmap(inner, "i", oversubscribe=True)(x).sum()

    x = ramp(ROWS + 3, 4) / 8
    assert_close(jax.value_and_grad(total)(x), (x.sum() * x.mean(), np.full(x.shape, 2 * x.mean())))


def test_keys_and_callbacks_belong_to_their_rows():
    seen = []

    def draw(key):
        jax.debug.callback(lambda i: seen.append(int(i)), lax.axis_index("i"))
        return jax.random.uniform(key)

    keys = jax.random.split(jax.random.key(0), ROWS)
    assert_close(pmap(draw, "i")(keys), jax.vmap(jax.random.uniform)(keys))
    jax.effects_barrier()
    assert sorted(seen) == list(range(ROWS))


def test_a_legacy_loop_runs_under_install():
    with pmap_compat.install():
        weights = jax.device_put_replicated(np.zeros(2, np.float32), jax.local_devices())
        step = jax.pmap(lambda w, x: w + lax.pmean(x, "i"), "i", donate_argnums=0)
        for _ in range(3):
            weights = step(weights, jax.device_put_sharded(list(ramp(ROWS, 2)), jax.devices()))
        on_cpu = jax.device_put(np.ones(2, np.float32), jax.devices("cpu")[0])
        assert_close(weights[0] + on_cpu, 3 * ramp(ROWS, 2).mean(0) + 1)
        assert platforms(weights[0]) == {jax.default_backend()}
