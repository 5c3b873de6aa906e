"""The contenders, each behind the same few operations and written as its users would write it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pmap_compat


def rows_on(count: int) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()[:count]), ("i",)), P("i"))


class Legacy:
    """`jax.pmap` of JAX 0.7.2, and, in a process under `install()`, the same code on the shim."""

    def pmap(self, fun: Callable[..., Any], rows: int, **options: Any) -> Callable[..., Any]:
        return jax.pmap(fun, "i", **options)

    def replicate(self, tree: Any, rows: int) -> Any:
        return jax.device_put_replicated(tree, jax.devices()[:rows])

    def unreplicate(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x[0], tree)


class Stock(Legacy):
    def replicate(self, tree: Any, rows: int) -> Any:
        sharding = rows_on(rows)
        return jax.tree.map(lambda x: jax.device_put(jnp.stack([x] * rows), sharding), tree)


class Compat:
    def pmap(self, fun: Callable[..., Any], rows: int, **options: Any) -> Callable[..., Any]:
        return pmap_compat.pmap(fun, "i", **options)

    def replicate(self, tree: Any, rows: int) -> Any:
        return pmap_compat.replicate(tree, jax.devices()[:rows])

    def unreplicate(self, tree: Any) -> Any:
        return pmap_compat.unreplicate(tree)


class Floor(Stock):
    """A hand-written `jit(shard_map)`."""

    def pmap(
        self,
        fun: Callable[..., Any],
        rows: int,
        static_broadcasted_argnums: tuple[int, ...] = (),
        donate_argnums: tuple[int, ...] = (),
    ) -> Callable[..., Any]:
        static = static_broadcasted_argnums

        def mapped(*args: Any, **kwargs: Any) -> Any:
            def per_device(shards: Any) -> Any:
                row, keywords = jax.tree.map(lambda x: jnp.squeeze(x, 0), shards)
                result = fun(
                    *(args[i] if i in static else x for i, x in enumerate(row)), **keywords
                )
                return jax.tree.map(lambda x: jnp.expand_dims(x, 0), result)

            dynamic = [None if i in static else x for i, x in enumerate(args)]
            specs = {"in_specs": P("i"), "out_specs": P("i"), "check_vma": False}
            return jax.shard_map(per_device, mesh=rows_on(rows).mesh, **specs)((dynamic, kwargs))

        return jax.jit(mapped, static_argnums=static, donate_argnums=donate_argnums)

    def unreplicate(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.addressable_data(0).squeeze(0), tree)


class Automatic(Floor):
    """Plain `jit` over a sharded batch, with the collectives left to the compiler."""


@jax.jit
def _squeeze_all(shards: list[jax.Array]) -> list[jax.Array]:
    return [x.squeeze(0) for x in shards]


class Runtime(Floor):
    """The floor, with shards moved and read by the runtime's own calls, and nothing checked."""

    def unreplicate(self, tree: Any) -> Any:
        """For leaves of one type."""
        from pmap_compat._jax.buffers import first_shard_reader

        leaves, structure = jax.tree.flatten(tree)
        shard = jax.core.ShapedArray((1, *leaves[0].shape[1:]), leaves[0].dtype)
        read = first_shard_reader(shard, leaves[0].sharding.update(spec=P()))
        return structure.unflatten(_squeeze_all(list(map(read, leaves))))

    def sender(self, tree: Any, rows: int) -> Callable[[], Any]:
        """Moves `tree` to the first `rows` devices. All that can be prepared is prepared here."""
        from pmap_compat._jax.private_names import BATCHED_TRANSFERS

        runtime, sharding = BATCHED_TRANSFERS.private, rows_on(rows)
        leaves, structure = jax.tree.flatten(tree)
        if isinstance(leaves[0], np.ndarray):
            devices = jax.devices()[:rows]
            parts = [(jax.typeof(x), sharding, np.split(x, rows), devices) for x in leaves]
            return lambda: structure.unflatten(itertools.starmap(runtime.put, parts))
        how = sharding._internal_device_list, sharding, runtime.reuse_input
        columns = [[x] * len(leaves) for x in how]
        return lambda: structure.unflatten(runtime.copy_all(leaves, *columns))


ENGINES = {
    "legacy": Legacy,
    "stock": Stock,
    "compat": Compat,
    "install": Legacy,
    "without": Legacy,  # under `install()`, with one extra off
    "floor": Floor,
    "jit": Automatic,
    "runtime": Runtime,
}
