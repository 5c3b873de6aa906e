"""Resident memory of the helpers, of a donated step, and of long runs. Linux only.

python -m benchmarks.memory
"""

from __future__ import annotations

import ctypes
import gc
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=8", JAX_PLATFORMS="cpu")

import jax
import jax.numpy as jnp
import numpy as np

from pmap_compat import pmap, replicate, unreplicate

COPY_MB = 256


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def settled() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return megabytes("VmRSS")


def in_copies(label: str, action: Callable[[], Any]) -> Any:
    before = settled()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    result = jax.block_until_ready(action())
    peak, held = megabytes("VmHWM") - before, settled() - before
    print(f"{label:28} holds {held / COPY_MB:4.1f} more copies, {peak / COPY_MB:4.1f} at its peak")
    return result


def drift(label: str, action: Callable[[], Any], times: int) -> None:
    for _ in range(times // 5):
        action()
    before = settled()
    for _ in range(times):
        action()
    print(f"{label:28} {settled() - before:+.1f} MB", flush=True)


def main() -> None:
    source = jax.block_until_ready(jnp.ones(COPY_MB * 2**18, np.float32))
    state = in_copies(f"replicate {COPY_MB} MB", lambda: replicate(source))
    in_copies("unreplicate", lambda: unreplicate(state))
    step = pmap(lambda x: x + 1, donate_argnums=0)
    in_copies("donated step", lambda: step(state))

    add = pmap(lambda x: x + 1)
    small = add(np.zeros((8, 4), np.float32))
    drift("100,000 calls", lambda: add(small), 100_000)
    drift("1,000 throwaway pmaps", lambda: pmap(lambda x: x + 1)(small), 1000)


if __name__ == "__main__":
    main()
