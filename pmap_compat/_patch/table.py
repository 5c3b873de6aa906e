"""Everything that `install()` restores. Each patch is applied whole or not at all."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pmap_compat._patch import indexing, jit_devices, mixing, names, shardings
from pmap_compat._patch.ledger import Ledger


class Patch(NamedTuple):
    restores: str
    apply: Callable[[Ledger], None]


PATCHES = {
    "pmap": [
        Patch("jax.pmap and the device_put functions", names.restore_functions),
        Patch("xla_pmap_p", names.restore_primitive),
        Patch("the jax_pmap_shmap_merge option", names.restore_option),
        Patch("PmapSharding", shardings.restore),
        Patch("x[i] on outputs", indexing.restore),
        Patch("mixing outputs with other arrays", mixing.restore),
        Patch("pmap inside a jit that is bound to other devices", jit_devices.restore),
    ],
    "aliases": [Patch("renamed functions and classes", names.restore_aliases)],
    "oversubscribe": [Patch("oversubscription by default", names.oversubscribe_by_default)],
}
