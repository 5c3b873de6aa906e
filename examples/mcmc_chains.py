"""256 chains of Hamiltonian Monte Carlo, on however many devices there are.

    python examples/mcmc_chains.py
    JAX_NUM_CPU_DEVICES=8 python examples/mcmc_chains.py

The target is a Bayesian linear regression, whose posterior is a Gaussian known in closed form.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pmap_compat import pmap

CHAINS, WARMUP, DRAWS, LEAPFROG_STEPS, STEP_SIZE = 256, 100, 400, 5, 0.05

rng = np.random.default_rng(0)
FEATURES = rng.normal(size=(40, 3)).astype(np.float32)
TARGETS = (FEATURES @ [1.0, -2.0, 0.5] + rng.normal(size=40)).astype(np.float32)


def energy(weights):
    """Minus the log posterior, for unit noise and a standard normal prior."""
    return (jnp.sum((TARGETS - FEATURES @ weights) ** 2) + jnp.sum(weights**2)) / 2


def transition(position, key):
    momentum_key, size_key, accept_key = jax.random.split(key, 3)
    momentum = jax.random.normal(momentum_key, position.shape)
    size = STEP_SIZE * jax.random.uniform(size_key, minval=0.5, maxval=1.5)

    def leapfrog(_, state):
        q, p = state
        p = p - size / 2 * jax.grad(energy)(q)
        q = q + size * p
        return q, p - size / 2 * jax.grad(energy)(q)

    q, p = lax.fori_loop(0, LEAPFROG_STEPS, leapfrog, (position, momentum))
    gain = energy(position) + momentum @ momentum / 2 - energy(q) - p @ p / 2
    position = jnp.where(jnp.log(jax.random.uniform(accept_key)) < gain, q, position)
    return position, position


def chain(key):
    """One chain, and the statistics that it computes together with all the others."""
    start_key, run_key = jax.random.split(key)
    start = 2 * jax.random.normal(start_key, (FEATURES.shape[1],))
    draws = lax.scan(transition, start, jax.random.split(run_key, WARMUP + DRAWS))[1][WARMUP:]
    mean = lax.pmean(draws.mean(0), "chain")
    within = lax.pmean(draws.var(0, ddof=1), "chain")
    between = lax.psum((draws.mean(0) - mean) ** 2, "chain") / (CHAINS - 1)
    variance = (DRAWS - 1) / DRAWS * within + between
    return mean, jnp.sqrt(variance), jnp.sqrt(variance / within)


def main():
    keys = jax.random.split(jax.random.key(0), CHAINS)
    sample = pmap(chain, "chain", out_axes=None, oversubscribe=True)
    mean, deviation, r_hat = jax.device_get(sample(keys))

    covariance = np.linalg.inv(FEATURES.T @ FEATURES + np.eye(FEATURES.shape[1]))
    exact_mean, exact_deviation = covariance @ FEATURES.T @ TARGETS, np.sqrt(np.diag(covariance))
    np.set_printoptions(precision=3, floatmode="fixed")
    print(f"{CHAINS} chains, devices: {jax.device_count()}")
    print("mean     ", mean, " exact", exact_mean)
    print("deviation", deviation, " exact", exact_deviation)
    print("R-hat    ", r_hat)
    close = np.allclose([mean, deviation], [exact_mean, exact_deviation], atol=0.005)
    if not close or r_hat.max() > 1.01:
        sys.exit("the chains do not match the exact posterior")


if __name__ == "__main__":
    main()
