"""The role of each class of values.

Each starts as rows. It loses its axis if nothing stands against that, and if the bodies of the maps
that return it prove that its rows stay equal.
"""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from pmap_compat._tools.migrate import axes
from pmap_compat._tools.migrate.axes import BATCH, REPLICATED, ROWS
from pmap_compat._tools.migrate.classes import MADE_AS_ROWS, Classes, Leaves, Reason
from pmap_compat._tools.migrate.idioms import SPLIT
from pmap_compat._tools.migrate.value_uses import Use
from pmap_compat._tools.trace.flow import Path, Token

Objection = tuple[Token, Reason]

_MOST_COPIES = 3  # places at which one class is given its axis back; more would not read well
_LONGEST_AXES = 160  # characters for one argument


class Solution:
    """A new one keeps every value as rows."""

    def __init__(self, classes: Classes) -> None:
        self.classes = classes
        self._candidates: dict[Token, str] = {}
        self._kept: dict[Token, Reason] = {}

    @classmethod
    def best(cls, classes: Classes, copies_for_all: bool = False) -> Solution:
        """With `copies_for_all`, a reader gets its axis back also where the map only returns it."""
        solution = cls(classes)
        solution._find_candidates()
        while solution._heed(solution._unproven()):  # first, since it is the best reason
            pass
        for token, reason in sorted(classes.objections, key=solution._rank):
            solution._keep(token, reason)
        solution._heed_readers(copies_for_all)
        while solution._heed(solution._unproven()) or solution._heed(solution._pointless()):
            pass
        return solution

    def role(self, token: Token) -> str:
        leader = self.classes.leader(token)
        return ROWS if leader in self._kept else self._candidates.get(leader, ROWS)

    def roles(self, leaves: Leaves) -> dict[Path, str]:
        return {path: self.role(token) for path, token in leaves.items()}

    def reason(self, token: Token) -> Reason | None:
        """Why it keeps its axis."""
        return self._kept.get(self.classes.leader(token))

    def _keep(self, token: Token, reason: Reason) -> None:
        self._kept.setdefault(self.classes.leader(token), reason)

    def _heed(self, objections: Iterable[Objection]) -> bool:
        """Returns whether that changed a role."""
        news = [(token, reason) for token, reason in objections if self.role(token) != ROWS]
        for token, reason in news:
            self._keep(token, reason)
        return bool(news)

    def _find_candidates(self) -> None:
        classes = self.classes
        kinds: dict[Token, set[str]] = defaultdict(set)
        for idiom, leaves in classes.makers.values():
            for token in leaves.values():
                kinds[classes.leader(token)].add(BATCH if idiom.kind == SPLIT else REPLICATED)
        for token in (token for leaves in classes.outputs.values() for token in leaves.values()):
            kinds[classes.leader(token)].add(REPLICATED)
        for leader, own in kinds.items():
            if len(own) == 1:
                self._candidates[leader] = min(own)
            else:
                self._keep(leader, Reason("it is a batch in one place, and state in another"))

    def _rank(self, objection: Objection) -> tuple[Any, ...]:
        """A class is told by its first reason."""
        _, reason = objection
        return reason.text != MADE_AS_ROWS, self._place(reason.node), reason.text

    def _place(self, node: ast.AST | None) -> tuple[str, int]:
        line = getattr(node, "lineno", 0)
        return (self.classes.project.home(node).name, line) if node and line else ("", 0)

    def _heed_readers(self, copies_for_all: bool) -> None:
        classes = self.classes
        taken = {classes.leader(t) for leaves in classes.inputs.values() for t in leaves.values()}
        copies = Counter[Token]()
        for reader in sorted(classes.readers, key=lambda reader: self._place(reader.node)):
            for leader in set(map(classes.leader, reader.leaves.values())):
                copies[leader] += reader.use is Use.READS
                is_worth_it = (copies_for_all or leader in taken) and copies[leader] <= _MOST_COPIES
                if self.role(leader) == BATCH or (reader.use is Use.READS and not is_worth_it):
                    self._keep(leader, Reason("a line reads its rows", reader.node))

    def _unproven(self) -> Iterator[Objection]:
        """The results whose rows their map's body may not keep equal."""
        for mapped, branch in self.classes.doubts:
            site = mapped.site
            for signature, _ in mapped.traces:
                differs = [
                    leaf.axis is not None and self.role(("input", site, leaf.path)) != REPLICATED
                    for leaf in signature.inputs
                ]
                for leaf, sources in zip(signature.outputs, signature.sources):
                    token = "result", site, leaf.path
                    if any(i < 0 or differs[i] for i in sources):
                        text = "it may differ between devices after this map"
                        yield token, Reason(text, site, is_drift=True)
                    elif branch:
                        yield token, Reason("a branch of the body was traced only one way", branch)

    def _pointless(self) -> Iterator[Objection]:
        """The classes that could lose their axis, but would gain nothing by it."""
        classes = self.classes
        mapped = classes.mapped()
        for node, (_, leaves) in classes.makers.items():
            own = [token for token in leaves.values() if classes.leader(token) in mapped]
            if all(self.role(token) == ROWS for token in own):
                yield from ((token, Reason("no map takes it", node)) for token in leaves.values())
        for site, leaves in classes.inputs.items():
            yield from self._scattered({p[1:]: t for p, t in leaves.items() if p[:1] == (0,)}, site)
        for site, leaves in classes.outputs.items():
            is_tuple = all(path and type(path[0]) is int for path in leaves)
            as_tuple = leaves if is_tuple else {(0, *p): token for p, token in leaves.items()}
            yield from self._scattered(as_tuple, site)

    def _scattered(self, leaves: Leaves, site: Any) -> Iterator[Objection]:
        """Equal leaves among differing ones, as in an environment's state, are not worth naming."""
        reason = Reason("it lies among values that differ between devices", site)
        for number in dict.fromkeys(path[0] for path in leaves if path):
            own = {path[1:]: token for path, token in leaves.items() if path[:1] == (number,)}
            for depth in (2, 1, 0):
                mixed = defaultdict(set)
                for path, token in own.items():
                    mixed[path[:depth]].add(self.role(token))
                found = [token for path, token in own.items() if len(mixed[path[:depth]]) > 1]
                yield from ((token, reason) for token in found)
                if found or len(axes.spelled(self.roles(own))) <= _LONGEST_AXES:
                    break
