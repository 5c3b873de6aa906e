"""What the body itself shows about its values. Both tests trace it, and neither runs it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from pmap_compat._tools.migrate.explain.survey import Body, Survey, trace


def varying_results(survey: Survey, depth: int, varying: Sequence[bool]) -> list[bool] | None:
    """Which results may differ along one level's axis, if the `varying` inputs do.

    `vmap` tracks just that. The answer is None if it cannot take the body.
    """
    name, size = survey.levels[depth]
    found: list[bool] = []

    @jax.custom_batching.custom_vmap
    def probe(marker: Any, results: list[Any]) -> Any:
        return marker

    @probe.def_vmap
    def _(axis_size: int, batched: Any, marker: Any, results: list[Any]) -> tuple[Any, bool]:
        found[:] = batched[1]
        return marker, True

    def row(marker: Any, leaves: list[Any]) -> Any:
        return probe(marker, jax.tree.leaves(survey.body(*leaves)))

    def rows(*leaves: Any) -> Any:
        stacked = [jax.lax.broadcast(x, (size,)) if v else x for x, v in zip(leaves, varying)]
        axes = [0 if v else None for v in varying]
        return jax.vmap(row, (0, axes), axis_name=name)(np.arange(size), stacked)

    others = [level for i, level in enumerate(survey.levels) if i != depth]
    inputs = [leaf.row for leaf in survey.inputs]
    try:
        trace(Body(rows, {}, jax.tree.structure((tuple(inputs), {}))), others, inputs)
    except Exception:  # It has no rule for some operations, such as a partial ppermute.
        return None
    return found


def growing_results(survey: Survey, batch: Collection[int]) -> set[int] | None:
    """The results that grow when these inputs get more examples; None if they cannot get more."""
    factor = int(np.prod(survey.sizes))
    rows = [_grown(x.row, factor) if i in batch else x.row for i, x in enumerate(survey.inputs)]
    try:
        results = jax.tree.leaves(trace(survey.body, survey.levels, rows)[1])
    except Exception:  # Shapes that no longer fit raise all kinds of errors.
        return None
    if len(results) != len(survey.outputs):
        return None
    return {
        i
        for i, (leaf, result) in enumerate(zip(survey.outputs, results))
        if leaf.row.shape and result.shape == _grown(leaf.row, factor).shape
    }


def _grown(row: jax.ShapeDtypeStruct, factor: int) -> jax.ShapeDtypeStruct:
    shape = row.shape[0] * factor, *row.shape[1:]
    return jax.ShapeDtypeStruct(shape, row.dtype, weak_type=row.weak_type)
