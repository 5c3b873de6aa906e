"""Keeping clear of a deadlock in the CPU runtime of JAX 0.8 to 0.11.

A device takes 32 pending computations. One more launch then waits for room, on a thread of the pool
that also runs the computations. A pending collective needs a thread for every device at once, so in
a small pool it never finishes. We therefore leave no collective pending when a call returns.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax

from pmap_compat._jax import VERSION


def pending_collectives_can_deadlock(local_devices: Sequence[Any]) -> bool:
    if VERSION >= (0, 12) or local_devices[0].platform != "cpu" or len(local_devices) == 1:
        return False
    threads = max(_cores(), local_devices[0].client.local_device_count())
    return threads < 2 * len(local_devices)  # Each device may have one running and one waiting.


def _cores() -> int:
    """As XLA counts them."""
    for setting in map(os.environ.get, ("PJRT_NPROC", "NPROC")):
        if setting and setting.isdecimal():
            return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclasses.dataclass
class Awaited:
    """A pytree that is rebuilt as its bare `result`, once that is computed.

    The C++ call cache runs no other code of ours after a launch.
    """

    result: Any


def wait_for_launch(results: Sequence[Any]) -> None:
    """The results of one launch are ready together, so one of them will do."""
    for result in results:
        if isinstance(result, jax.Array):
            result.block_until_ready()
            return


def _awaited(structure: Any, leaves: Sequence[Any]) -> Any:
    wait_for_launch(leaves)
    return structure.unflatten(leaves)


jax.tree_util.register_pytree_node(
    Awaited, lambda node: jax.tree_util.tree_flatten(node.result), _awaited
)
