"""PM001: jax.pmap is not the legacy pmap."""

from __future__ import annotations

from collections.abc import Iterator

from pmap_compat._tools.lint.analysis.module import Module
from pmap_compat._tools.lint.findings import Match, Rule
from pmap_compat._tools.lint.rules._swap import swaps

PAGE = """\
Since JAX 0.8, jax.pmap is a wrapper round jit(shard_map). It refuses inputs that are committed to
other devices, cannot be nested, and its outputs are global arrays. pmap_compat.pmap has the legacy
signature and behaviour, and hands over to jax.pmap on a JAX that still has the legacy engine, so
the swap can be merged before the upgrade.

    - step = jax.pmap(train_step, axis_name="batch")
    + step = pmap_compat.pmap(train_step, axis_name="batch")

To leave pmap altogether, pmap_compat.explain(step, *args) prints the equivalent shard_map.

Fix: safe. None is offered in a file that replaces jax.pmap (by assignment, mock.patch or
chex.fake_pmap), because the replacement would stop taking effect.
"""


def find(module: Module) -> Iterator[Match]:
    for reference, fix, safe in swaps(module, module.names.references({"jax.pmap"})):
        yield Match(
            reference.node,
            "jax.pmap lost its legacy behaviour in JAX 0.8",
            "use pmap_compat.pmap, or move to jax.shard_map",
            fix,
            safe,
            imported_by=reference.imported_by,
        )


RULE = Rule("PM001", "stock-pmap", "jax.pmap is not the legacy pmap", PAGE, find)
