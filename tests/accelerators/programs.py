"""Programs to compile for accelerators that are not there, each beside a hand-written twin."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from pmap_compat import pmap


class Pair(NamedTuple):
    ours: object
    by_hand: object
    args: tuple


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def train(params, x):
    def loss(params):
        h = x
        for w, b in params:
            h = jnp.tanh(h @ w + b)
        return (h**2).mean()

    value, grads = lax.pmean(jax.value_and_grad(loss)(params), "i")
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value


def ring(x):
    def step(carry, _):
        return lax.ppermute(carry @ x, "i", [(i, (i + 1) % 8) for i in range(8)]), None

    return lax.scan(step, x, None, 8)[0]


def experts(x, w):
    return lax.all_to_all(jnp.tanh(lax.all_to_all(x, "i", 0, 0) @ w), "i", 0, 0)


def sharded_weights(w, x):
    return lax.psum_scatter(x.T @ jnp.tanh(x @ lax.all_gather(w, "i", tiled=True)), "i", tiled=True)


def in_groups(x):
    return x - lax.pmean(x, "i", axis_index_groups=[[0, 1, 2, 3], [4, 5, 6, 7]])


def flat(body, *args, donate=()):
    def pair(devices):
        def per_device(*blocks):
            rows = jax.tree.map(lambda x: x[0], blocks)
            return jax.tree.map(lambda x: x[None], body(*rows))

        by_hand = twin(per_device, Mesh(devices, ("i",)), donate)
        return Pair(pmap(body, "i", devices=devices, donate_argnums=donate), by_hand, args)

    return pair


def twin(per_device, mesh, donate=()):
    mapped = jax.shard_map(
        per_device, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False
    )
    rows = jax.NamedSharding(mesh, P("i"))
    return jax.jit(mapped, in_shardings=rows, out_shardings=rows, donate_argnums=donate)


def nest(devices):
    def inner(x):
        return lax.pmean(x @ x, "j") * x - lax.pmean(x, "i")

    def per_device(x):
        return lax.all_gather(inner(x[0, lax.axis_index("j")]), "j")[None]

    by_hand = twin(per_device, Mesh(np.reshape(devices, (2, 4)), ("i", "j")))
    return Pair(pmap(pmap(inner, "j"), "i", devices=devices), by_hand, (floats(2, 4, 256, 256),))


def oversubscribed(devices):
    def per_device(x):
        return jnp.tanh(x @ x) + lax.psum(x.sum(0), "i")

    ours = pmap(
        lambda x: jnp.tanh(x @ x) + lax.psum(x, "i"), "i", devices=devices, oversubscribe=True
    )
    return Pair(ours, twin(per_device, Mesh(devices, ("i",))), (floats(64, 128, 128),))


PROGRAMS = {
    "training step": flat(
        train, [(floats(8, 512, 512), floats(8, 512))] * 4, floats(8, 128, 512), donate=(0,)
    ),
    "ring": flat(ring, floats(8, 256, 256), donate=(0,)),
    "experts": flat(experts, floats(8, 8, 128, 256), floats(8, 256, 256)),
    "sharded weights": flat(
        sharded_weights, floats(8, 128, 1024), floats(8, 256, 1024), donate=(0,)
    ),
    "groups": flat(in_groups, floats(8, 256, 256)),
    "nest": nest,
    "oversubscribed": oversubscribed,
}
