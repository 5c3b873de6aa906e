"""One call as its `shard_map` form needs it: names, mesh, and each leaf's axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from pmap_compat._tools.migrate.explain.survey import Leaf, NoPlainForm, Placement, Survey
from pmap_compat._tools.migrate.identifiers import Names, choose

_RESERVED = {"jax", "jnp", "np", "Mesh", "NamedSharding", "P", "functools", "multihost_utils"}
_RESERVED |= {"mesh", "result", "per_device", "mapped", "per_leaf", "in_specs", "out_specs"}
_RESERVED |= {"structure", "zip"}

TOO_MANY_ROWS = (
    "it has more rows than devices, which shard_map alone cannot express. Map over the devices, "
    "and over each device's rows with jax.vmap; then try again."
)


class Value(NamedTuple):
    name: str
    leaves: list[Placement]
    is_array: bool = False
    is_static: bool = False
    keyword: str | None = None


class Outline(NamedTuple):
    survey: Survey
    names: Names
    arguments: list[Value]
    results: list[Value]  # one for each element, if the result is a plain tuple
    is_tuple: bool


def of_call(survey: Survey) -> Outline:
    if survey.is_oversubscribed:
        raise NoPlainForm(TOO_MANY_ROWS)
    names = choose(survey, _RESERVED)
    inputs, outputs = iter(survey.inputs), iter(survey.outputs)
    positional, keywords = (part.children() for part in survey.body.structure.children())
    arguments = [
        _value(name, tree, inputs)._replace(
            is_static=i in survey.body.statics, keyword=name if i >= len(positional) else None
        )
        for i, (name, tree) in enumerate(zip(names.arguments, [*positional, *keywords]))
    ]
    structure = survey.out_structure
    is_tuple = structure.node_data() is not None and structure.node_data()[0] is tuple
    parts = structure.children() if is_tuple else [structure]
    results = [
        _value(f"result[{i}]" if is_tuple else "result", tree, outputs)
        for i, tree in enumerate(parts)
    ]
    return Outline(survey, names, arguments, results, is_tuple)


def _value(name: str, tree: Any, leaves: Iterable[Leaf]) -> Value:
    placements = [leaf.placement for leaf in itertools.islice(leaves, tree.num_leaves)]
    is_array = tree.num_leaves == 1 and jax.tree_util.treedef_is_leaf(tree)
    return Value(name, placements, is_array)
