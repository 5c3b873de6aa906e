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

from pmap_compat._jax import old_homes
from pmap_compat._patch.ledger import Ledger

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
    return old_homes.narrow_randint()(_typed(key), minval, maxval, result.shape, result.dtype)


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


def student(
    stock: Callable[..., jax.Array], /, key: jax.Array, df: Any, *args: Any, **kwargs: Any
) -> jax.Array:
    result = jax.eval_shape(lambda: stock(key, df, *args, **kwargs))  # It checks the arguments.
    shared, half = random.split(key)[0], jnp.asarray(df, result.dtype) / 2
    spread = random.gamma(shared, half, result.shape, result.dtype)
    return random.normal(shared, result.shape, result.dtype) * jnp.sqrt(half / spread)


def restore_gamma(ledger: Ledger) -> None:
    """For `beta`, `dirichlet`, `chisquare`, `t`, `f`, `ball` and `generalized_normal` too."""

    def draw(stock: Callable[..., Any], key: jax.Array, alpha: Any, log_space: bool) -> jax.Array:
        # A shape below 1 is drawn as one more, and then scaled down by a uniform number.
        is_small = alpha < 1
        larger = stock(key, jnp.where(is_small, alpha + 1, alpha), log_space)
        u = jnp.where(is_small, random.uniform(random.split(key)[1], (), larger.dtype), 1)
        if log_space:
            return larger + jnp.log(u) * (1 / alpha)
        scaled = larger * u ** (1 / alpha)
        return jnp.where(scaled == 0, jnp.finfo(scaled.dtype).tiny, scaled)

    ledger.wrap(old_homes.gamma_sampler(), draw)


def restore_bfloat16(ledger: Ledger) -> None:
    """For every sampler and initializer that starts from uniform numbers."""

    def draw(
        stock: Callable[..., Any], key: jax.Array, low: Any, high: Any, shape: Any, dtype: Any
    ) -> jax.Array:
        if dtype != jnp.bfloat16:
            return stock(key, low, high, shape, dtype)
        low, high = jnp.asarray(low, dtype), jnp.asarray(high, dtype)
        fraction = (random.bits(key, shape, np.uint16) >> 9).astype(dtype) / 128  # 7 bits fit.
        return jnp.maximum(low, fraction * (high - low) + low)

    ledger.wrap(old_homes.uniform_sampler(), draw)


def restore_mapped_rbg(ledger: Ledger) -> None:
    generator = lax.rng_bit_generator_p
    rules = old_homes.batching_rules(generator)
    stock = rules[generator]

    def rule(*args: Any, **params: Any) -> Any:
        *_, operands, dims = args
        if dims[0] is None:
            return stock(*args, **params)
        keys = jnp.moveaxis(operands[0], dims[0], 0)
        return lax.map(lambda key: generator.bind(key, **params), keys), (0, 0)

    ledger.set(rules, generator, rule)


def _typed(key: jax.Array) -> jax.Array:
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else random.wrap_key_data(key)
