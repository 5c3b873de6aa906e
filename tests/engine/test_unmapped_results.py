"""An `out_axes=None` result is the first row's on every device, at no cost if the rows agree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pmap_compat import pmap
from tests.support import identity, needs_our_engine, ramp

pytestmark = needs_our_engine


def total(v):
    return lax.psum(v, "i")


def copies(x):
    return {np.asarray(shard.data).tobytes() for shard in x.addressable_shards}


EQUAL = {
    "reduced": lambda w, v: w - jax.nn.relu(lax.pmean(v, "i")),
    "gathered": lambda w, v: lax.all_gather(v, "i").sum(),
    "a helper that also takes rows": lambda w, v: total(jnp.clip(v, 0, 9)) + jnp.clip(w, 0, 9),
    "scan": lambda w, v: lax.scan(lambda c, _: ((c[0] + total(c[1]), v), ()), (w, v), None, 2)[0][
        0
    ],
    "while": lambda w, v: lax.while_loop(lambda c: total(c * v) < 99, lambda c: c * 2, w),
    "cond": lambda w, v: lax.cond(w > 0, total, lambda v: w, v),
    "nest": lambda w, v: pmap(lambda u: total(u * v), "j")(jnp.stack([w, w])),
}
UNEQUAL = {
    "index": lambda w, v: w + lax.axis_index("i"),
    "groups": lambda w, v: lax.psum(v, "i", axis_index_groups=[[0, 1], [2, 3]]),
    "permuted": lambda w, v: lax.ppermute(w, "i", [(1, 0)]),
    "second step of a scan": lambda w, v: lax.scan(lambda c, _: (v, c), w, None, 2)[1],
    "number of steps": lambda w, v: lax.while_loop(lambda c: c < 3 * v, lambda c: c + 1, w),
    "choice of branch": lambda w, v: lax.cond(v > 1, lambda: w, lambda: -w),
    "inner axis of that name": lambda w, v: pmap(total, "i")(jnp.stack([v, v])),
}


def run(body, out_axes):
    f, args = pmap(body, "i", in_axes=(None, 0), out_axes=out_axes), (np.float32(2), ramp(4))
    return f(*args), f.lower(*args).as_text().count("stablehlo.all_reduce")


@pytest.mark.parametrize("name", [*EQUAL, *UNEQUAL])
def test_only_a_result_that_may_differ_is_sent(name):
    (first, sends), (rows, own) = (run((EQUAL | UNEQUAL)[name], axes) for axes in (None, 0))
    assert copies(first) == {np.asarray(rows)[0].tobytes()}
    assert sends - own == (name in UNEQUAL)


@pytest.mark.parametrize("on", [4, 3], ids=["a device per row", "padded"])
def test_every_type_arrives_exact_to_the_bit(on):
    rows = np.array([[-0.0, np.nan, 1e-42, 3], *[[1, 1, 1, 1]] * 3], np.float32)
    leaves = [rows.astype(t) for t in (np.float32, jnp.bfloat16, np.complex64, jnp.float8_e5m2)]
    leaves += [(-ramp(4, 2)).astype(t) for t in (np.int8, jnp.int4, np.int32)] + [ramp(4) < 2]
    keys = jax.random.split(jax.random.key(0), 4)
    f = pmap(identity, devices=jax.devices()[:on], oversubscribe=True, out_axes=None)
    got, key = f((leaves, keys))
    assert [copies(x) for x in got] == [{x[0].tobytes()} for x in leaves]
    assert copies(jax.random.key_data(key)) == copies(jax.random.key_data(keys[0]))
