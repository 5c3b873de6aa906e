"""One run of a job with JAX's persistent cache. It prints the programs that it found there."""

import jax
from jax import lax

from pmap_compat import pmap, to_global
from pmap_compat._map.placement import device_choice
from tests.processes import cluster
from tests.processes.scenarios import mine
from tests.support import assert_close, ramp


def summed(x):
    return 2 * x + lax.psum(x + 1, "i")


def numbered(x):
    return x * lax.axis_index("i")


def announcing_hits(name, function, *args):
    def listen(event, **_):
        if listening and event == "/jax/compilation_cache/cache_hits":
            print(f"\nfound {name}\n", end="")

    listening = True
    jax.monitoring.register_event_listener(listen)
    result, listening = function(*args), False
    return result


if __name__ == "__main__":
    cluster.join()
    x = ramp(4)
    assert_close(pmap(summed, "i")(mine(x)), mine(2 * x + 14))
    assert_close(pmap(summed, "i").lower(mine(x)).compile()(mine(x)), mine(2 * x + 14))

    device_choice._CACHE_KEY_HAS_DEVICES = ("cpu",)  # as on TPUs
    f, wanted = pmap(numbered, "i"), mine(x * (x - 1))
    announcing_hits("the jit", jax.jit(abs), to_global(mine(x)))
    assert_close(announcing_hits("the map", f, mine(x)), wanted)
    assert_close(jax.jit(f)(mine(x)), wanted)
    if jax.process_index() == 1:
        assert_close(f(mine(x)), wanted)
