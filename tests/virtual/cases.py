"""Small programs for 8 devices. Each must give on virtual devices what it gives on real ones."""

import functools
import json
import sys

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pmap_compat
from pmap_compat._tools.migrate.helper import OPTIONS, SHARD_MAP, helper_source
from tests.support import plus_total, ramp

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def layout(x):
    """All that a program can learn about where `x` lies."""
    shards = [
        (s.device.id, str(s.index), s.replica_id, s.data, [d.id for d in s.data.devices()])
        for s in x.addressable_shards
    ]
    ids = sorted(device.id for device in x.devices())
    return shards, ids, x.sharding.shard_shape(x.shape), x.sharding.is_fully_replicated


def line():
    return Mesh(jax.devices(), ("x",))


def grid():
    return Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))


@case
def counts_and_lists():
    client = jax.extend.backend.get_backend()
    lists = jax.devices(), jax.local_devices(), jax.devices("cpu"), client.local_devices()
    counts = jax.device_count(), jax.local_device_count(), client.device_count()
    last = jax.devices()[-1]
    facts = (
        str(last),
        last.platform,
        last.device_kind,
        last.process_index,
        isinstance(last, jax.Device),
    )
    return [[d.id for d in devices] for devices in lists], counts, len(set(jax.devices())), facts


@case
def keys_and_batch_statistics():
    def step(key, x):
        noisy = x + jax.random.normal(key, x.shape)
        return lax.pmean(((noisy - noisy.mean()) ** 2).sum(), "i")

    n = jax.local_device_count()
    return jax.pmap(step, "i")(jax.random.split(jax.random.key(0), n), ramp(32).reshape(n, -1))


@case
def shards_of_outputs():
    f = jax.pmap(lambda x: (plus_total(x), x, lax.psum(x, "i")), "i", out_axes=(0, 1, None))
    f(ramp(8, 2))  # The second call does not go through Python.
    return [layout(y) for y in f(ramp(8, 2))]


@case
def listed_devices():
    devices = [jax.devices()[i] for i in (7, 0, 5, 2)]
    f = jax.pmap(plus_total, "i", devices=devices)
    return layout(f(f(ramp(4, 2)))), layout(jax.pmap(plus_total, "i")(ramp(3)))


@case
def rows_of_outputs():
    y, keys = jax.pmap(lambda x: (x, jax.random.key(x[0])))(ramp(8, 2, dtype=np.int32))
    data = jax.random.key_data
    shard = keys.addressable_shards[5].data
    return y[0], y[5], y[-1], list(y), data(keys[3]), data(shard), y.addressable_data(6), y + 1


@case
def nested_maps():
    inner = jax.pmap(lambda x: lax.psum(x, "j") + 100 * lax.psum(x, ("i", "j")), "j")
    return jax.pmap(inner, "i")(ramp(2, 4))


@case
def transformations():
    f = jax.pmap(lambda x: jnp.sin(plus_total(x)), "i")
    x = ramp(8, 2) / 50
    return jax.grad(lambda x: f(x).sum())(x), jax.jit(f)(x), jax.vmap(f)(np.stack([x, -x]))


@case
def donated_state():
    step = jax.pmap(plus_total, "i", donate_argnums=0)
    first = jax.device_put_replicated(jnp.ones(2), jax.devices())
    return step(step(step(first))), first.is_deleted()


@case
def donation_spares_what_lies_on_other_devices():
    step = jax.pmap(plus_total, "i", donate_argnums=0)
    elsewhere = jax.device_put_replicated(1.0, jax.devices()[4:])
    return step(elsewhere), elsewhere


@case
def placing_helpers():
    devices = jax.devices()[:1:-1]
    rows = [jax.device_put(row, device) for row, device in zip(ramp(6, 2), devices)]
    placed = [
        jax.device_put_sharded(rows, devices),
        jax.device_put_replicated(3, devices),
        pmap_compat.shard(ramp(16)),
        pmap_compat.to_global(ramp(16)),
        jax.device_put(ramp(8), jax.sharding.PmapSharding.default((8,))),
    ]
    others = pmap_compat.unreplicate(placed[:3]), pmap_compat.unshard(placed[2])
    return list(map(layout, placed)), [x.weak_type for x in placed], others


@case
def one_device():
    device = jax.devices()[5]
    x = jax.device_put(ramp(2), device)
    with jax.default_device(device):
        y = jnp.ones(2) + x
    moved = (
        jnp.zeros(2, device=x.device),
        jnp.ones(2).to_device(device),
        jnp.array(y, device=device),
    )
    return layout(x), x.device == device, y, list(map(layout, moved))


@case
def as_flax_replicates():
    sharding = NamedSharding(Mesh(np.array(jax.local_devices()), ("d",)), P("d"))
    state = jax.device_put(jnp.stack([jnp.arange(3.0)] * 8), sharding)

    def unreplicate(x):
        if type(x.sharding).__name__ == "SingleDeviceSharding":
            return x[0]
        first = x.addressable_shards[0].data
        return first if x.sharding.is_fully_replicated else first.squeeze(0)

    step = jax.pmap(plus_total, "i")
    results = state, step(state), 2 * state, jax.jit(step)(state), jax.jit(step)(ramp(8, 3))
    return state.sharding == sharding, [unreplicate(x) for x in results]


@case
def meshes_and_jit():
    mesh = jax.make_mesh((2, 4), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    both, fourths = NamedSharding(mesh, P(("y", "x"))), NamedSharding(mesh, P("y"))
    x = jax.device_put(ramp(8, 4), both)
    f = jax.jit(lambda x: x - x.mean(), in_shardings=both, out_shardings=fourths)
    constrained = jax.jit(lambda x: lax.with_sharding_constraint(x + 1, fourths))
    compiled = f.lower(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)).compile()
    sizes = mesh.size, dict(mesh.shape), mesh_utils.create_device_mesh((4, 2)).shape
    return sizes, layout(x), layout(f(x)), layout(constrained(x)), compiled(x)


@case
def arrays_from_parts():
    sharding = NamedSharding(Mesh(jax.devices()[::-1], ("x",)), P("x"))
    parts = [jax.device_put(row, device) for row, device in zip(ramp(8, 2), jax.devices())]
    return (
        jax.make_array_from_single_device_arrays((16,), sharding, parts),
        jax.make_array_from_callback((16,), sharding, lambda i: np.full(2, float(i[0].start))),
        layout(jax.make_array_from_process_local_data(sharding, ramp(16))),
    )


@case
def shard_map_of_a_training_step():
    @jax.jit
    @functools.partial(
        jax.shard_map, mesh=line(), in_specs=(P(), P("x")), out_specs=(P(), P("x")), check_vma=False
    )
    def step(w, x):
        loss, grads = jax.value_and_grad(lambda w: jnp.tanh((x - x.mean()) @ w["a"]).sum())(w)
        return jax.tree.map(jnp.subtract, w, lax.pmean(grads, "x")), loss[None]

    w, losses = step({"a": ramp(2) / 9}, ramp(16, 2) ** 0.5)
    w, losses = step(w, ramp(16, 2) ** 0.5)
    return layout(w["a"]), layout(losses)


@case
def the_helper_that_migrate_writes():
    helper = {}
    wanted = {"sharded", "replicate", "vmap", *OPTIONS}
    exec(helper_source(SHARD_MAP, wanted), helper)
    sharded, axes = helper["sharded"], (helper["REPLICATED"], helper["ROWS"])

    def step(w, x):
        loss, grads = jax.value_and_grad(lambda w: jnp.sin(w * x).sum())(w)
        return w - lax.pmean(grads, "i"), loss

    f = sharded(step, "i", in_axes=axes, out_axes=axes, donate_argnums=0)
    w = helper["replicate"](ramp(2) / 9)
    for _ in range(2):
        w, losses = f(w, ramp(8, 2) / 9)
    nest = sharded(sharded(lambda x: x + lax.psum(x, ("i", "j")), "j"), "i")
    return layout(w), layout(losses), nest(ramp(2, 4))


@case
def shard_map_collectives_on_two_axes():
    def f(x, scale):
        both = "y", "x"
        scale += len(jax.sharding.get_abstract_mesh().manual_axes)
        return [
            lax.psum(x, "y") * scale + lax.axis_index(both) + lax.axis_size(both),
            lax.all_gather(x, both, tiled=True),
            lax.psum_scatter(x, both, tiled=True),
            lax.all_to_all(x, "y", 0, 1, tiled=True),
            lax.all_to_all(x, both, 0, 1, tiled=True),
            lax.ppermute(x, "y", [(0, 1), (1, 2)]),
            lax.ppermute(x, ("x", "y"), [(i, (i + 1) % 8) for i in range(8)]),
        ]

    mapped = jax.shard_map(f, mesh=grid(), in_specs=(P("y", "x"), None), out_specs=P(("x", "y")))
    return jax.jit(mapped, static_argnums=1)(ramp(32, 4), 3)


@case
def shard_map_under_grad():
    def gradient(check_vma):
        def f(w, x):
            return lax.pmean(jnp.sin(w * x).sum(), "x")

        specs = {"in_specs": (P(), P("x")), "out_specs": P()}
        mapped = jax.shard_map(f, mesh=line(), check_vma=check_vma, **specs)
        return jax.jit(jax.grad(mapped, (0, 1)))(ramp(2), ramp(8, 2))

    return gradient(True), gradient(False)


def answer(name):
    """What a case gives, as JSON data."""
    return json.loads(json.dumps(CASES[name](), default=lambda x: [str(x.dtype), x.tolist()]))


if __name__ == "__main__":
    with pmap_compat.install(virtual_devices=8):
        json.dump({name: answer(name) for name in CASES}, sys.stdout)
