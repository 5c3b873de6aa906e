"""One run of a job with JAX's persistent cache. It prints the maps that it found there."""

import jax
from jax import lax

from pmap_compat import pmap
from pmap_compat._map.placement import device_choice
from tests.processes import cluster
from tests.processes.scenarios import mine
from tests.support import assert_close, ramp


def count_hit(event, **_):
    hits.append(event == "/jax/compilation_cache/cache_hits")


def summed(x):
    return 2 * x + lax.psum(x + 1, "i")


def numbered(x):
    return x * lax.axis_index("i")


if __name__ == "__main__":
    cluster.join()
    hits, x = [], ramp(4)
    assert_close(pmap(summed, "i")(mine(x)), mine(2 * x + 14))
    assert_close(pmap(summed, "i").lower(mine(x)).compile()(mine(x)), mine(2 * x + 14))

    device_choice._CACHE_KEY_HAS_DEVICES = ("cpu",)  # as on TPUs
    jax.monitoring.register_event_listener(count_hit)
    f, wanted = pmap(numbered, "i"), mine(x * (x - 1))
    assert_close(f(mine(x)), wanted)
    print("found" if any(hits) else "compiled", "the map without collectives")
    assert_close(jax.jit(f)(mine(x)), wanted)
    if jax.process_index() == 1:
        assert_close(f(mine(x)), wanted)
