import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pmap_compat import pmap, replicate, strict
from pmap_compat._arrays import transfer
from pmap_compat._jax import buffers
from pmap_compat._jax.private_names import CALL_CACHE
from pmap_compat._map.call import Calls
from pmap_compat._observers import observing
from tests.support import (
    ROOT,
    Counted,
    assert_close,
    devices,
    identity,
    needs_our_engine,
    on_mesh,
    plus_total,
    ramp,
)

pytestmark = needs_our_engine


def executables():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


def test_one_trace_and_one_executable_serve_every_placement_and_wrapping():
    x = ramp(4, 2)
    inputs = [x, jnp.asarray(x), on_mesh(x, (3, 2, 1, 0), "x"), pmap(identity, "other")(x)]
    inputs.append(replicate(x[0], devices(0, 1, 2, 3)))
    body, before = Counted(), executables()
    for value in inputs:
        pmap(body, "i")(value)
    assert (body.traces, executables() - before) == (1, 1)


def test_gradients_reuse_the_trace_and_their_executables():
    body = Counted(jnp.sin)
    gradient = jax.grad(lambda x: pmap(body)(x).sum())
    gradient(ramp(2))
    before = executables()
    gradient(ramp(2))
    assert (body.traces, executables()) == (1, before)


def test_settings_and_options_are_part_of_the_signature():
    body = Counted()
    assert pmap(body)(np.ones(2)).dtype == np.float32
    with jax.enable_x64(True):
        assert pmap(body)(np.ones(2)).dtype == np.float64
    assert pmap(body, out_axes=None)(np.ones(2)).shape == ()
    assert body.traces == 3


@pytest.mark.skipif(not CALL_CACHE.applies, reason="the plain path is Python")
def test_warm_calls_stay_out_of_python(monkeypatch):
    closed_over = jnp.arange(100.0)
    f = pmap(lambda x, n, *, key: x * n + closed_over[3], static_broadcasted_argnums=1)
    keys = pmap(identity)(jax.random.split(jax.random.key(0), 4))
    inputs = [ramp(4), ramp(4, 2), pmap(identity)(ramp(4)), jnp.asarray(ramp(4))]
    for x in inputs:
        f(x, 2, key=keys)
    monkeypatch.setattr(Calls, "row", None)
    for x in inputs:
        assert_close(f(x, 2, key=keys), np.asarray(x) * 2 + 3)


@pytest.mark.skipif(not CALL_CACHE.applies, reason="the plain path is Python")
@pytest.mark.parametrize("is_new", [False, True])
def test_an_observer_sees_every_call_and_passes_the_warm_ones_to_a_cache(is_new, monkeypatch):
    seen = []

    def observer(map, proceed, args, kwargs):
        seen.append(map.fun)
        return proceed(*args, **kwargs)

    f = pmap(jnp.negative)
    if not is_new:
        f(ramp(4))
    with observing(observer):
        f(ramp(4))
        monkeypatch.setattr(Calls, "row", None)
        for scale in (2, 3):
            assert_close(f(scale * ramp(4)), -scale * ramp(4))
    monkeypatch.undo()
    f(ramp(4))
    monkeypatch.setattr(Calls, "row", None)
    assert_close(f(ramp(4)), -ramp(4))
    assert seen == [jnp.negative] * 3


@pytest.mark.skipif(not CALL_CACHE.applies, reason="the plain path is Python")
def test_calls_leave_python_again_after_a_strict_block(monkeypatch):
    f = pmap(jnp.negative)
    with strict():
        f(ramp(8))
    f(ramp(8))
    monkeypatch.setattr(Calls, "row", None)
    assert_close(f(ramp(8)), -ramp(8))


def test_results_need_no_placing_when_the_function_is_wrapped_anew(monkeypatch):
    state = pmap(jnp.negative)(ramp(4, 7))
    monkeypatch.setattr(transfer, "place", None)
    monkeypatch.setattr(buffers, "send_all", None)
    assert_close(pmap(jnp.negative)(state), ramp(4, 7))


def test_each_wrapper_counts_its_own_signatures():
    body = Counted()
    for _ in range(4):
        f = pmap(body)
        f(ramp(2))
        assert f._cache_size == 1


def test_a_trace_outlasts_many_of_jits():
    body = Counted()
    pmap(body)(ramp(2))
    other = jax.jit(identity)
    for size in range(2100):
        other.trace(jax.ShapeDtypeStruct((size,), bool))
    pmap(body)(ramp(2))
    assert body.traces == 1


def test_a_function_wrapped_again_runs_its_python_under_disable_jit():
    body = Counted(jnp.negative)
    pmap(body)(ramp(2)), pmap(body)(ramp(2))
    again = pmap(body)
    gc.collect()
    with jax.disable_jit():
        assert_close([again(ramp(2)), pmap(body)(ramp(2))], [-ramp(2)] * 2)
    assert body.traces == 3


def test_a_function_wrapped_for_each_call_still_refuses_a_donated_argument():
    body = Counted(jnp.negative)
    state = pmap(identity)(ramp(4))
    for _ in range(3):
        old, state = state, pmap(body, donate_argnums=0)(state)
    with pytest.raises((ValueError, RuntimeError), match="deleted"):
        pmap(body, donate_argnums=0)(old)


@pytest.mark.parametrize("clear", [lambda f: jax.clear_caches(), lambda f: f._cache_clear()])
def test_clearing_reaches_later_wrappers(clear):
    body = Counted()
    first = pmap(body)
    first(ramp(2)), pmap(body)(ramp(2))
    clear(first)
    first(ramp(3)), pmap(body)(ramp(2))
    assert body.traces == 3


def test_nothing_outlives_the_function():
    def use():
        table, static = jnp.ones(100) * 2, Counted()

        def body(x, static):
            return x + table

        for _ in range(3):
            pmap(body, static_broadcasted_argnums=1)(ramp(2), static)
        return [weakref.ref(value) for value in (body, table, static)]

    use()
    before = executables()
    references = use()
    assert executables() == before
    assert [reference() for reference in references] == [None] * 3


def test_caches_clear_with_jaxs():
    body = Counted()
    f = pmap(body)
    f(ramp(2)), f(ramp(3)), f(ramp(2))
    assert f._cache_size == 2
    jax.clear_caches()
    gc.collect()
    assert f._cache_size == 0
    f(ramp(2))
    assert body.traces == 3


def test_threads_share_one_trace():
    body, start = Counted(plus_total), threading.Barrier(4, timeout=60)

    def call(scale):
        start.wait()
        return [pmap(body, "i")(scale * ramp(4)) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(call, range(4))), [[s * (ramp(4) + 10)] * 5 for s in range(4)])
    assert body.traces == 1


def test_an_unhashable_callable_can_be_mapped():
    class Unhashable(Counted):
        __hash__ = None

    assert_close(pmap(Unhashable())(ramp(2)), ramp(2))


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))]
)
def test_the_function_can_be_copied_and_pickled(duplicate):
    assert_close(duplicate(pmap(plus_total, "i", in_axes=(0,)))(ramp(2)), ramp(2) + 3)


def test_the_signature_is_the_functions():
    f = pmap(lambda x, *, scale=2: x)
    assert inspect.getfullargspec(f)[0::4] == (["x"], ["scale"])
    assert not hasattr(f, "scale")


@pytest.mark.parametrize("donated", [(), 0])
def test_debug_nans_catches_cached_calls_and_keeps_their_argument(donated):
    body = Counted(jnp.log)
    f, negative = pmap(body, donate_argnums=donated), pmap(identity)(-ramp(2))
    f(pmap(identity)(ramp(2)))
    with jax.debug_nans(True):
        for call in (f, f, pmap(body, donate_argnums=donated)):
            call(pmap(identity)(ramp(2)))
            with pytest.raises(FloatingPointError, match=r"\(nan\).* of Counted"):
                call(negative)
    assert not negative.is_deleted()


def test_a_function_that_release_0_1_pickled_still_loads():
    """It is `operator.mul`, oversubscribed over axis 1, with a static second argument."""
    f = pickle.loads((ROOT / "tests/engine/released.pickle").read_bytes())
    assert_close(f(ramp(2, 16), 3), 3 * ramp(2, 16))
