"""A data-parallel classifier, written for the legacy `jax.pmap` and not edited since.

On JAX 0.10 and later it stops at `jax.device_put_replicated`. Run it with:

    pmap-compat run --cpu-devices 8 examples/legacy_classifier.py
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

CLASSES, HIDDEN, BATCH, STEPS, LEARNING_RATE = 3, 32, 240, 300, 0.3


def spirals(rng, size):
    """Points on three interleaved spiral arms, labelled by arm."""
    labels, radius = rng.integers(CLASSES, size=size), rng.uniform(0.2, 2.0, size)
    angle = 2 * np.pi * labels / CLASSES + 1.5 * radius + rng.normal(0, 0.15, size)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return points.astype(np.float32), labels.astype(np.int32)


def initial_layer(rng, inputs, outputs):
    weights = rng.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)
    return {"w": weights, "b": np.zeros(outputs, np.float32)}


def logits(params, points):
    hidden = jnp.tanh(points @ params["hidden"]["w"] + params["hidden"]["b"])
    return hidden @ params["out"]["w"] + params["out"]["b"]


def cross_entropy(params, points, labels):
    log_probabilities = jax.nn.log_softmax(logits(params, points))
    return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()


@functools.partial(jax.pmap, axis_name="batch", donate_argnums=0)
def train_step(params, points, labels):
    loss, grads = jax.value_and_grad(cross_entropy)(params, points, labels)
    loss, grads = jax.lax.pmean((loss, grads), "batch")
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, grads), loss


def main():
    devices, rng = jax.local_devices(), np.random.default_rng(0)
    print(f"training on {len(devices)} devices")
    params = {"hidden": initial_layer(rng, 2, HIDDEN), "out": initial_layer(rng, HIDDEN, CLASSES)}
    params = jax.device_put_replicated(params, devices)
    for step in range(STEPS + 1):
        points, labels = spirals(rng, BATCH)
        points, labels = points.reshape(len(devices), -1, 2), labels.reshape(len(devices), -1)
        params, loss = train_step(params, points, labels)
        if step % 100 == 0:
            print(f"step {step:3}  loss {float(loss[0]):.3f}")

    trained = jax.tree.map(lambda x: x[0], params)
    points, labels = spirals(rng, 1000)
    print(f"accuracy {float((logits(trained, points).argmax(1) == labels).mean()):.3f}")


if __name__ == "__main__":
    main()
