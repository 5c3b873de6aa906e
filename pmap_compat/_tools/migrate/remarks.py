"""What a plan says in words: why `jit` will not do, and what deserves a look."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from pmap_compat._roles.trees import BATCH, REPLICATED, ROWS
from pmap_compat._tools.files import short_path
from pmap_compat._tools.migrate.explain.survey import Survey
from pmap_compat._tools.migrate.roles import Roles, is_one_key
from pmap_compat._tools.migrate.samples import Sample, varies
from pmap_compat._tools.migrate.source import GLOBALS
from pmap_compat._tools.migrate.values import Signature

_PER_DEVICE = "axis_index", "ppermute", "all_to_all", "reduce_scatter"
_MOST_NAMED = 4


def obstacles_to_jit(
    survey: Survey, signature: Signature, roles: Roles, directory: str
) -> Iterator[str]:
    count = len(survey.inputs)
    rows = {i for i, form in enumerate(roles.forms) if form.role == ROWS}
    keys = {i for i in rows if i < count and is_one_key(survey.inputs[i])}
    if keys:
        yield f"each device has its own random key ({_listed(signature, keys)})"
    per_device = [entry for entry in survey.collectives if entry.primitive in _PER_DEVICE]
    for primitive, file, line in per_device:
        yield f"the body uses {primitive} at {short_path(file, directory)}:{line}"
    if own := {i for i in rows - keys if i < count}:
        yield f"each device has its own state or statistics ({_listed(signature, own)})"
    state = {i for link in roles.links if link.is_fed_back for i in link.result.leaves}
    if local := {i for i in rows - state if i >= count}:
        is_all = rows == local and not per_device
        remedy = "; averaging that with pmean may allow jit" if is_all else ""
        yield f"each device returns a value of its own ({_listed(signature, local)}){remedy}"


def warnings(
    survey: Survey, signature: Signature, roles: Roles, samples: Sequence[Sample]
) -> Iterator[str]:
    count, depth, forms = len(survey.inputs), len(survey.levels), roles.forms
    for argument, result, is_fed_back in roles.links:
        split = {
            i
            for i, j in zip(argument.leaves, result.leaves)
            if not varies(samples[0].inputs[i], depth)
            and forms[j].role == ROWS
            and forms[i].role != BATCH
            and (roles.has_proof or any(varies(s.outputs[j - count], depth) for s in samples))
        }
        if split:
            yield (
                f"{_listed(signature, split)} goes in replicated and comes out differing between "
                f"devices{'' if is_fed_back else f', if {result.path} is its next value'}. That is "
                "often a missing pmean. If it is meant, as for batch statistics, keep it as rows."
            )
    leaves = [*survey.inputs, *survey.outputs]
    if gained := {
        i for i, form in enumerate(forms) if form.role == ROWS and form.axes != leaves[i].placement
    }:
        yield (
            f"{_listed(signature, gained)} had no mapped axis, but may differ between devices. It "
            "now has a leading axis; as a result, pmap gave only its first row."
        )
    if not roles.has_proof:
        yield "jax.vmap cannot take the body, so no result could be proved replicated."
    if all(form.role == REPLICATED for form in forms[:count]):
        yield (
            "no argument differed between devices, so a batch would have passed for replicated "
            "state. Plan from real data."
        )
    taken = getattr(survey.body.fun, "__globals__", {})
    theirs = [
        x for x in GLOBALS if x in taken and "jax" not in repr(type(taken[x])) + repr(taken[x])
    ]
    if theirs:
        yield f"the module has its own {', '.join(theirs)}. Rename that in the pasted source."


def about_containers(signature: Signature, leaves: Collection[int]) -> str:
    return (
        f"{_listed(signature, leaves)} mixes roles in a container that the source cannot rebuild, "
        "so all of it keeps the leading axis. Pass or return its parts separately to avoid that."
    )


def _listed(signature: Signature, leaves: Collection[int]) -> str:
    paths = signature.paths(leaves.__contains__)
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(paths[:_MOST_NAMED]) + more
