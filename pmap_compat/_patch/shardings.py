"""`PmapSharding`, as a view of the `NamedSharding` that outputs really have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from pmap_compat._arrays.layout import checked_devices, is_row_sharding, row_sharding, seen_sharding
from pmap_compat._arrays.leaves import is_concrete
from pmap_compat._events import emit
from pmap_compat._jax import hooks
from pmap_compat._patch.ledger import Ledger
from pmap_compat._patch.serving import serve

_ONE_ROW = "pmap_only_row"


class _RecognisesOutputs(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return is_row_sharding(instance)


class PmapSharding(metaclass=_RecognisesOutputs):
    """The sharding of pmap's outputs counts as an instance of this class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "PmapSharding cannot be built from a sharding spec, since JAX removed those. Use "
            "PmapSharding.default(shape, sharded_dim, devices), or a jax.sharding.NamedSharding."
        )

    @classmethod
    def default(
        cls, shape: Sequence[int], sharded_dim: int | None = 0, devices: Sequence[Any] | None = None
    ) -> NamedSharding:
        """The sharding that pmap gives an output of this shape."""
        if devices is None and sharded_dim is None:
            raise ValueError("PmapSharding.default: give `devices` when `sharded_dim` is None.")
        listed = checked_devices(devices, "PmapSharding.default")
        if sharded_dim is None:
            return seen_sharding(row_sharding(listed, None), tuple(shape))
        rows = shape[sharded_dim]
        if rows > len(listed) or (devices is not None and rows != len(listed)):
            raise ValueError(
                f"PmapSharding.default: axis {sharded_dim} of shape {tuple(shape)} needs {rows} "
                f"devices, but there are {len(listed)}."
            )
        return seen_sharding(row_sharding(listed[:rows], sharded_dim % len(shape)), tuple(shape))


def _is_mapped(sharding: Any) -> bool:
    return is_row_sharding(sharding) and any(sharding.spec)


def _typeof(stock: Callable[..., Any], x: Any) -> Any:
    """Newer chex asks the type, not the array, whether an output on one device is mapped."""
    aval = stock(x)
    if not is_concrete(x):
        return aval
    if not _is_mapped(x.sharding) or x.sharding.num_devices > 1:
        return aval
    mesh = jax.sharding.AbstractMesh((1,), (_ONE_ROW,), (jax.sharding.AxisType.Auto,))
    return aval.update(sharding=NamedSharding(mesh, PartitionSpec()))


def restore(ledger: Ledger) -> None:
    stock = vars(NamedSharding)["is_fully_replicated"]

    def is_fully_replicated(sharding: NamedSharding) -> bool:
        # Flax and chex take True to mean that there is no mapped axis, even on one device.
        if not stock.__get__(sharding, NamedSharding):
            return False
        return not (_is_mapped(sharding) or sharding.mesh.axis_names == (_ONE_ROW,))

    def devices(sharding: NamedSharding) -> Any:
        if not is_row_sharding(sharding):
            raise AttributeError("'NamedSharding' object has no attribute 'devices'")
        emit("removed-name", "PmapSharding.devices")
        return sharding.mesh.devices.ravel()

    serve(ledger, "jax.sharding", {"PmapSharding": lambda: PmapSharding}, replace=True)
    ledger.set(NamedSharding, "is_fully_replicated", property(is_fully_replicated))
    ledger.wrap(hooks.Hook(jax, "typeof"), _typeof)
    ledger.set(NamedSharding, "devices", property(devices))
