"""The arguments and the result of a call as named trees, whose leaves are indices."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax

from pmap_compat._roles.trees import children, name_of
from pmap_compat._tools.explain.names import Names
from pmap_compat._tools.explain.survey import Survey


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    path: str  # an expression for it, such as state.params["w"]
    tree: Any  # each leaf is its index among the inputs, and then the outputs
    key: Hashable = None  # its name within its parent

    @property
    def leaves(self) -> list[int]:
        return jax.tree.leaves(self.tree)

    @property
    def is_leaf(self) -> bool:
        return isinstance(self.tree, int)

    @property
    def children(self) -> list[Value]:
        return [Value(self._path(key), x, name_of(key)) for key, x in children(self.tree) or ()]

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

    def _path(self, key: Any) -> str:
        name = name_of(key)
        if isinstance(key, jax.tree_util.GetAttrKey) or dataclasses.is_dataclass(self.tree):
            return f"{self.path}.{name}"
        return f"{self.path}[{literal(name)}]"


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


def signature(survey: Survey, names: Names) -> Signature:
    count = len(survey.inputs)
    args, kwargs = survey.body.structure.unflatten(range(count))
    trees = [*args, *(kwargs[name] for name in sorted(kwargs))]
    result = survey.out_structure.unflatten(range(count, count + len(survey.outputs)))
    arguments = [Value(name, tree) for name, tree in zip(names.arguments, trees)]
    return Signature(
        arguments, sorted(survey.body.statics), sorted(kwargs), Value("result", result)
    )


def literal(value: Any) -> str:
    return json.dumps(value) if type(value) is str and value.isascii() else repr(value)
