"""The random samplers whose draws have changed, so that a seed gives its old numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.typing import ArrayLike

from pmap_compat._jax import older

_SMALLEST_REJECTED_RATE = 10  # Below it, JAX counts arrivals, which it does as it always did.


def randint(
    stock: Callable[..., jax.Array],
    /,
    key: jax.Array,
    shape: Sequence[int],
    minval: ArrayLike,
    maxval: ArrayLike,
    dtype: Any = None,
    **newer: Any,
) -> jax.Array:
    today = functools.partial(stock, key, shape, minval, maxval, dtype or int, **newer)
    if dtype is None or newer or np.dtype(dtype).kind not in "iu" or np.dtype(dtype).itemsize >= 4:
        return today()
    result = jax.eval_shape(today)  # It checks the arguments.
    return older.narrow_randint()(_typed(key), minval, maxval, result.shape, result.dtype)


def poisson(
    stock: Callable[..., jax.Array], /, key: jax.Array, lam: ArrayLike, *args: Any, **kwargs: Any
) -> jax.Array:
    counts = stock(key, lam, *args, **kwargs)
    if kwargs.keys() - {"shape", "dtype"}:
        return counts
    rate = lax.stop_gradient(jnp.broadcast_to(lam, counts.shape).astype(np.float32))
    is_large = rate >= _SMALLEST_REJECTED_RATE
    # The old sampler gave the other places this rate, and went on until they were accepted too.
    drawn = _last_accepted(_typed(key), jnp.where(is_large, rate, 1e5))
    return jnp.where(is_large, drawn.astype(counts.dtype), counts)


@jax.jit
def _last_accepted(key: jax.Array, rate: jax.Array) -> jax.Array:
    """Hörmann's transformed rejection, in rounds that end when each place has been accepted."""
    width = 0.931 + 2.53 * jnp.sqrt(rate)
    tail = -0.059 + 0.02483 * width
    scale = 1.1239 + 1.1328 / (width - 3.4)
    squeeze = 0.9277 - 3.6224 / (width - 2)

    def one_round(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        key, *subkeys = random.split(state[0], 3)
        place, height = (random.uniform(subkey, rate.shape, np.float32) for subkey in subkeys)
        margin = 0.5 - abs(place - 0.5)
        count = jnp.floor((2 * tail / margin + width) * (place - 0.5) + rate + 0.43)
        log_height = jnp.log(height * scale / (tail / (margin * margin) + width))
        is_under = log_height <= -rate + count * jnp.log(rate) - lax.lgamma(count + 1)
        is_possible = (count >= 0) & ((margin >= 0.013) | (height <= margin))
        is_accepted = ((margin >= 0.07) & (height <= squeeze)) | (is_possible & is_under)
        return key, jnp.where(is_accepted, count, state[1]), state[2] & ~is_accepted

    start: tuple[jax.Array, ...] = key, jnp.full_like(rate, -1), jnp.isfinite(rate)
    return lax.while_loop(lambda state: state[2].any(), one_round, start)[1]


def _typed(key: jax.Array) -> jax.Array:
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else random.wrap_key_data(key)
