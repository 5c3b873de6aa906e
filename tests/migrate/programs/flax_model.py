"""A Flax model with dropout and batch statistics, in the style of its examples of 2024."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import jax_utils
from flax.training import common_utils, train_state


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(16, use_bias=False)(x))
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=not train)(nn.relu(x)))


class TrainState(train_state.TrainState):
    batch_stats: Any


def train_step(state, batch, key, decay):
    def loss_of(params):
        logits, updates = state.apply_fn(
            {"params": params, "batch_stats": state.batch_stats},
            batch["x"],
            train=True,
            rngs={"dropout": jax.random.fold_in(key, state.step)},
            mutable=["batch_stats"],
        )
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()
        return loss + decay * optax.tree.norm(params, squared=True), updates

    (loss, updates), grads = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    loss, grads = jax.lax.pmean((loss, grads), "batch")
    return state.apply_gradients(grads=grads, **updates), {"loss": loss}


fun = functools.partial(train_step, decay=1e-3)
p_train_step = jax.pmap(fun, "batch", donate_argnums=0)


def main():
    rng = np.random.default_rng(0)
    variables = jax.jit(Net().init, static_argnums=2)(jax.random.key(0), jnp.ones((1, 5)), False)
    state = TrainState.create(apply_fn=Net().apply, tx=optax.sgd(0.1, 0.9), **variables)
    state = jax_utils.replicate(state)
    keys = jax.random.split(jax.random.key(1), jax.local_device_count())
    for _ in range(6):
        batch = {"x": rng.normal(size=(32, 5)).astype(np.float32), "y": rng.integers(3, size=32)}
        state, metrics = p_train_step(state, common_utils.shard(batch), keys)
    print(f"loss {float(jax_utils.unreplicate(metrics)['loss']):.4f}")


if __name__ == "__main__":
    main()
