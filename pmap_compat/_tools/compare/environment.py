"""What may move numbers from one run to the next: versions, devices and options."""

from __future__ import annotations

import os
import platform
import re
from typing import Any, NamedTuple

import numpy as np

from pmap_compat import _older

Environment = dict[str, Any]

_EFFECTS = {
    "jax_enable_x64": "changes default dtypes and rounding",
    "jax_threefry_partitionable": (
        "changes every random number; the default became True in JAX 0.5, so set "
        "JAX_THREEFRY_PARTITIONABLE to the same value in both runs"
    ),
    "jax_default_prng_impl": "changes every random number",
    "jax_random_seed_offset": "changes every random number",
    "jax_default_matmul_precision": "changes the rounding of matrix products",
    "jax_disable_jit": "changes rounding",
    "device kind": "changes rounding",
    "device count": "changes shapes and the results of collectives",
}
_THREEFRY = "jax_threefry_partitionable"
# The changes that move numbers with no error. The others stop a program, and then it gets a hint.
_SILENT = "jax_", "jax.random.", "jax.numpy.empty", "jax.numpy.hypot"


class ChangedSetting(NamedTuple):
    name: str
    recorded: Any
    now: Any
    effect: str | None


def current() -> Environment:
    import jax  # which a launcher does without

    flags = re.sub(r"--xla_force_host_platform_device_count=\d+", "", os.getenv("XLA_FLAGS", ""))
    options = jax.config.values
    return {
        "jax": jax.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "machine": platform.machine(),
        "device kind": jax.local_devices()[0].device_kind,
        "device count": jax.device_count(),
        "process count": jax.process_count(),
        "XLA_FLAGS": " ".join(flags.split()),
    } | {name: str(options.get(name)) for name in _EFFECTS if name.startswith("jax_")}


def changes(before: Environment, now: Environment) -> list[ChangedSetting]:
    names = [name for name in now if before.get(name, now[name]) != now[name]]
    return [ChangedSetting(name, before[name], now[name], _EFFECTS.get(name)) for name in names]


def moved_defaults(before: Environment, now: Environment) -> list[str]:
    """The defaults of JAX that have changed between the two versions, and move numbers."""
    try:
        old, new = (_older.parse_version(str(setup.get("jax"))) for setup in (before, now))
    except ValueError:  # a release that the table does not know
        return []
    # Either run may have set an option itself, so its recorded value counts and not the table's.
    flipped = old < (0, 5) <= new and (before.get(_THREEFRY), now.get(_THREEFRY)) == (
        "False",
        "True",
    )
    return [_THREEFRY] * flipped + [
        entry.name
        for entry in _older.entries().values()
        if entry.kind is _older.Kind.BEHAVIOUR
        and entry.level is _older.Level.WRITTEN_FOR
        and entry.name.startswith(_SILENT)
        and entry.existed_in(old)
        and not entry.existed_in(new)
        and not any(option in entry.name for option in now if option.startswith("jax_"))
    ]
