"""The arguments and the result of a call as named trees."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from pmap_compat._roles.trees import children, name_of
from pmap_compat._tools.migrate.explain.survey import Survey
from pmap_compat._tools.migrate.identifiers import Names


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """Holds no instance: the arrays must be free to go, and a constructor may refuse stand-ins."""

    path: str  # an expression for it, such as state.params["w"]
    key: Hashable  # its name within its parent
    kind: type
    structure: Any
    leaves: list[int]  # their indices among the inputs, and then the outputs
    children: list[Value]
    is_leaf: bool
    is_updatable: bool  # whether a copy with some children replaced is one short expression

    def renamed(self, path: str) -> Value:
        parts = [x.renamed(path + x.path.removeprefix(self.path)) for x in self.children]
        return dataclasses.replace(self, path=path, children=parts)

    def subtrees(self) -> Iterator[Value]:
        yield self
        for child in self.children:
            yield from child.subtrees()

    def uniform_parts(self, label: Callable[[int], Any]) -> Iterator[tuple[Value, Any]]:
        """The largest subtrees whose leaves all have one label, each with it."""
        labels = set(map(label, self.leaves))
        if len(labels) == 1:
            yield self, labels.pop()
        else:
            for child in self.children:
                yield from child.uniform_parts(label)


class Signature(NamedTuple):
    arguments: list[Value]  # positional, then by keyword; a static one has no leaves
    statics: list[int]
    keywords: list[str]
    result: Value

    @property
    def dynamic(self) -> list[Value]:
        return [value for i, value in enumerate(self.arguments) if i not in self.statics]

    @property
    def values(self) -> list[Value]:
        return [*self.dynamic, self.result]

    def paths(self, label: Callable[[int], bool]) -> list[str]:
        """The largest subtrees for whose leaves `label` holds."""
        parts = (part for value in self.values for part in value.uniform_parts(label))
        return [value.path for value, holds in parts if holds]


def signature(survey: Survey, names: Names, args: Any, kwargs: dict[str, Any]) -> Signature:
    statics, indices = sorted(survey.body.statics), itertools.count()
    trees = [None if i in statics else arg for i, arg in enumerate(args)]
    trees += [kwargs[name] for name in sorted(kwargs)]
    arguments = [_value(name, None, tree, indices) for name, tree in zip(names.arguments, trees)]
    result = survey.out_structure.unflatten(leaf.row for leaf in survey.outputs)
    return Signature(arguments, statics, sorted(kwargs), _value("result", None, result, indices))


def _value(path: str, key: Hashable, tree: Any, indices: Iterator[int]) -> Value:
    structure = jax.tree.structure(tree)
    if (found := children(tree)) is None:
        return Value(path, key, type(tree), structure, [next(indices)], [], True, False)
    parts = []
    for entry, child in found:
        name = name_of(entry)
        is_field = isinstance(entry, jax.tree_util.GetAttrKey) or dataclasses.is_dataclass(tree)
        step = f".{name}" if is_field else f"[{literal(name)}]"
        parts.append(_value(path + step, name, child, indices))
    leaves = [i for part in parts for i in part.leaves]
    return Value(path, key, type(tree), structure, leaves, parts, False, _is_updatable(tree, parts))


def _is_updatable(tree: Any, parts: list[Value]) -> bool:
    copy: object
    try:
        if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
            fields = [str(part.key) for part in parts]
            copy = dataclasses.replace(tree, **{name: getattr(tree, name) for name in fields})
        elif isinstance(tree, Mapping):
            copy = type(tree)({**tree})  # type: ignore[call-arg]
        else:
            copy = tree._replace()
    except Exception:  # a constructor of its own, or no such method
        return False
    return jax.tree.structure(copy) == jax.tree.structure(tree)


def literal(value: Any) -> str:
    return json.dumps(value) if type(value) is str and value.isascii() else repr(value)
