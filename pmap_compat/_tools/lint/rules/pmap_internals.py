"""PM004: xla_pmap_p and most of pxla are gone."""

from __future__ import annotations

from collections.abc import Iterator

from pmap_compat._tools.lint.analysis.module import Module
from pmap_compat._tools.lint.findings import Match, Remedy, Removal, Rule

PAGE = """\
The legacy engine's primitive, xla_pmap_p, and its classes in jax.interpreters.pxla (ShardingSpec,
Chunked, PmapExecutable and others) are gone from JAX 0.10. JAX 0.11 removed most of what remained
in that module.

A pmap now appears in a jaxpr as a jit of a shard_map, so a rule for xla_pmap_p is never used and
can be deleted:

    - from jax.interpreters.pxla import xla_pmap_p
    - rules[xla_pmap_p] = call_rule

Describe layouts with jax.sharding.NamedSharding; its devices_indices_map(shape) stands in for
spec_to_indices. `pmap-compat run` restores xla_pmap_p, but none of the other names.

Fix: none.
"""


def _in_pxla(names: str) -> list[str]:
    return [f"jax.interpreters.pxla.{name}" for name in names.split()]


_RESTORED = ("jax.interpreters.pxla.xla_pmap_p", "jax.extend.core.primitives.xla_pmap_p")
_GONE_FROM_0_10 = [
    *_RESTORED,
    *_in_pxla(
        """Chunked MapTracer NoSharding PmapExecutable Replicated ShardedAxis ShardingSpec Unstacked
        are_op_shardings_equal is_op_sharding_replicated parallel_callable shard_args
        spec_to_indices"""
    ),
    "jax._src.interpreters.pxla.xla_pmap_p",
    "jax.lib.xla_extension.PmapFunction",
    "jax.lib.xla_extension.pmap_lib",
]
_GONE_FROM_0_11 = _in_pxla(
    """ArrayMapping Index MeshAxisName MeshExecutable are_hlo_shardings_equal
    array_mapping_to_axis_resources global_aval_to_result_handler global_result_handlers
    is_hlo_sharding_replicated op_sharding_to_indices"""
)
_REMOVED = dict.fromkeys(_GONE_FROM_0_10, "0.10") | dict.fromkeys(_GONE_FROM_0_11, "0.11")


def find(module: Module) -> Iterator[Match]:
    for node, name, imported_by in module.unguarded(_REMOVED):
        yield Match(
            node,
            f"{name} is gone from JAX {_REMOVED[name]}",
            "delete this case: a pmap is now a jit of a shard_map"
            if name.endswith(".xla_pmap_p")
            else "use jax.sharding and jax.stages, which describe every array and executable",
            removal=Removal(name, Remedy.RUN if name in _RESTORED else Remedy.UPGRADE),
            imported_by=imported_by,
        )


RULE = Rule("PM004", "pmap-internals", "xla_pmap_p and most of pxla are gone", PAGE, find)
