"""The private places that virtual devices patch. No check here touches a device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pmap_compat._jax.extras import Need
from pmap_compat._jax.hooks import Hook, _function, _private
from pmap_compat._jax.types import Jaxpr, Sharding

VIRTUAL_DEVICES = Need(
    "install: virtual devices",
    without="`virtual_devices` is an error",
    Client="lib:xla_client.Client",
    bridge="xla_bridge",
    lower="interpreters.pxla:lower_sharding_computation",
    put="interpreters.pxla:batched_device_put",
    inner_shardings="dispatch:get_intermediate_shardings",
)


def device_sources() -> tuple[Any, type]:
    """The module and the class that also count devices, which some programs reach for."""
    private = _private(VIRTUAL_DEVICES)
    return private.bridge, private.Client


def jit_lowering() -> Hook:
    """The function that lowers a jit, given the shardings of its arguments and results."""
    return _function(
        VIRTUAL_DEVICES,
        "lower",
        "closed_jaxpr",
        "api_name",
        "fun_name",
        "in_shardings",
        "out_shardings",
    )


def array_maker() -> Hook:
    """The function that makes an array from the data of its shards."""
    return _function(VIRTUAL_DEVICES, "put", "aval", "sharding")


def shardings_inside(jaxpr: Jaxpr) -> Iterator[Sharding]:
    return (sharding for sharding, _ in VIRTUAL_DEVICES.private.inner_shardings(jaxpr))
