"""Give each leaf of a call its role, from the values that were seen and from the body."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pmap_compat._roles.trees import BATCH, REPLICATED, ROWS
from pmap_compat._tools.migrate import proofs
from pmap_compat._tools.migrate.explain.survey import Leaf, Placement, Survey
from pmap_compat._tools.migrate.samples import Sample, varies
from pmap_compat._tools.migrate.values import Signature, Value


class Form(NamedTuple):
    role: str
    axes: Placement  # for rows, where each level's axis is


class Link(NamedTuple):
    """A part of the result that looks like an argument, and so may be state."""

    argument: Value
    result: Value
    is_fed_back: bool


class Roles(NamedTuple):
    forms: list[Form]  # of the inputs, and then of the outputs
    links: list[Link]
    has_proof: bool


class Inference:
    """Keeps what the traces of the body showed, since each watched call asks again."""

    def __init__(self, survey: Survey, signature: Signature) -> None:
        self._survey, self._signature = survey, signature
        self._leaves = [*survey.inputs, *survey.outputs]
        self._count, self._depth = len(survey.inputs), len(survey.levels)
        self._proofs: dict[tuple[int, tuple[bool, ...]], list[bool] | None] = {}
        self._growth: dict[frozenset[int], set[int] | None] = {}

    def roles(self, samples: Sequence[Sample], as_rows: Collection[int] = ()) -> Roles:
        """`as_rows` are leaves that must keep the leading axis, whatever they hold."""
        seen = [[*sample.inputs, *sample.outputs] for sample in samples]
        # For each leaf, the levels along which it differs.
        levels = [
            {level for call in seen for level in range(self._depth) if call[i].shape[level] > 1}
            for i in range(len(self._leaves))
        ]
        for i in as_rows:
            levels[i] |= self._mapped(i)
        links = list(self._links(samples))
        pairs = [
            pair
            for link in links
            if link.is_fed_back
            for pair in zip(link.argument.leaves, link.result.leaves)
        ]
        has_proof = self._spread(levels, pairs)
        for link in links:
            if link.is_fed_back and self._is_environment(link.argument, levels):
                for i in link.argument.leaves:
                    levels[i] |= self._mapped(i)
                has_proof = self._spread(levels, pairs)
        state = {i for pair in pairs for i in pair}
        batch = self._batch({i for i in range(self._count) if levels[i]}, state | {*as_rows})
        forms = []
        for i, leaf in enumerate(self._leaves):
            if i in batch and self._is_leading(i):
                forms.append(Form(BATCH, ()))
            elif not levels[i]:
                forms.append(Form(REPLICATED, ()))
            else:
                keeps_axes = levels[i] <= self._mapped(i)
                forms.append(Form(ROWS, leaf.placement if keeps_axes else (*range(self._depth),)))
        return Roles(forms, links, has_proof)

    def _spread(self, levels: list[set[int]], pairs: list[tuple[int, int]]) -> bool:
        """Add the results that the body cannot prove replicated, and the state that they become."""
        has_proof, before = True, None
        while before != (before := [set(entry) for entry in levels]):
            for level in range(self._depth):
                key = level, tuple(level in entry for entry in levels[: self._count])
                if key not in self._proofs:
                    self._proofs[key] = proofs.varying_results(self._survey, *key)
                flags = self._proofs[key]
                has_proof &= flags is not None
                for i in range(self._count, len(levels)):
                    if flags is None or flags[i - self._count]:
                        levels[i].add(level)
            for argument, result in pairs:
                levels[argument] = levels[result] = levels[argument] | levels[result]
        return has_proof

    def _is_environment(self, state: Value, levels: list[set[int]]) -> bool:
        """Whether all of it counts examples, and its equal leaves lie scattered among the rest."""
        sizes = {self._leaves[i].row.shape[:1] for i in state.leaves}
        is_scattered = any(len({bool(levels[i]) for i in x.leaves}) > 1 for x in state.children)
        return is_scattered and len(sizes) == 1 and sizes != {()}

    def _links(self, samples: Sequence[Sample]) -> Iterator[Link]:
        taken: set[int] = set()
        arguments, results = self._signature.arguments, list(self._signature.result.subtrees())
        candidates = [(position, value) for position, value in enumerate(arguments)]
        candidates += [
            (position, part) for position, value in candidates for part in value.children
        ]
        for position, argument in candidates:
            if not argument.leaves or taken & {*argument.leaves}:
                continue
            alike = [r for r in results if not taken & {*r.leaves} and self._is_alike(argument, r)]
            fed = [r for r in alike if self._is_fed_back(position, argument, r, samples)]
            if fed or (alike and argument in arguments):
                result = (fed or alike)[0]
                taken.update(argument.leaves + result.leaves if fed else ())
                yield Link(argument, result, bool(fed))

    def _is_alike(self, argument: Value, result: Value) -> bool:
        def types(value: Value) -> list[object]:
            leaves = (self._leaves[i] for i in value.leaves)
            return [(leaf.row.shape, leaf.row.dtype, leaf.placement) for leaf in leaves]

        return types(argument) == types(result) and argument.structure == result.structure

    def _is_fed_back(
        self, position: int, argument: Value, result: Value, samples: Sequence[Sample]
    ) -> bool:
        pairs = [(i, j - self._count) for i, j in zip(argument.leaves, result.leaves)]
        if len(samples) > 1:
            first, second = samples[:2]
            same = [np.array_equal(second.inputs[i], first.outputs[j], True) for i, j in pairs]
            return 2 * sum(same) >= len(same)
        # One call cannot show it. Replicated state is donated, or comes back partly replicated.
        inputs, outputs = samples[0]
        equal = [(i, j) for i, j in pairs if not varies(inputs[i], self._depth)]
        if position in self._survey.donated:
            return bool(equal)
        return any(not varies(outputs[j], self._depth) for _, j in equal)

    def _batch(self, differing: set[int], excluded: set[int]) -> set[int]:
        """The leaves whose next axis counts examples: the body must take more of them."""
        able = {i for i in range(self._count) if self._has_examples(i)} - excluded
        arguments = [{*value.leaves} for value in self._signature.dynamic if value.leaves]
        sizes = {i: self._leaves[i].row.shape[0] for i in able}
        # Arguments that are a batch throughout, or would be one but for equal rows, as a mask has.
        uniform = [own for own in arguments if own <= able and len({sizes[i] for i in own}) == 1]
        wanted = able & differing
        wanted |= {i for own in uniform if own & wanted for i in own}
        batch: set[int] = set()
        grown: set[int] = set()
        groups = [{i for i in wanted if sizes[i] == size} for size in {sizes[i] for i in wanted}]
        for group in [wanted, *groups]:
            equal = [own for own in uniform if not own & wanted]
            equal = [own for own in equal if sizes[min(own)] in {sizes[i] for i in group}]
            trials = [group, group & differing, *(group | own for own in equal)]
            trials += [group.union(*equal), *(group - own for own in arguments)]
            for trial in trials if not group & batch else ():
                if trial and (results := self._growing(batch | trial)) is not None:
                    batch, grown = batch | trial, results
                    break
        if not batch:  # The body fixes the batch size, which does not matter to shard_map.
            matrices = {i for i in able if len(self._leaves[i].row.shape) > 1}
            return {i for own in uniform if own <= wanted and matrices & wanted for i in own}
        return (batch | {self._count + i for i in grown}) - excluded

    def _growing(self, batch: set[int]) -> set[int] | None:
        if (key := frozenset(batch)) not in self._growth:
            self._growth[key] = proofs.growing_results(self._survey, key)
        return self._growth[key]

    def _has_examples(self, i: int) -> bool:
        leaf = self._leaves[i]
        return self._is_leading(i) and bool(leaf.row.shape) and not is_one_key(leaf)

    def _is_leading(self, i: int) -> bool:
        return self._leaves[i].placement == (*range(self._depth),)

    def _mapped(self, i: int) -> set[int]:
        return {level for level, axis in enumerate(self._leaves[i].placement) if axis is not None}


def is_one_key(leaf: Leaf) -> bool:
    if jax.dtypes.issubdtype(leaf.row.dtype, jax.dtypes.prng_key):
        return not leaf.row.shape
    return leaf.row.dtype == np.uint32 and leaf.row.shape in ((2,), (4,))
