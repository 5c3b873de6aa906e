"""Which calls of a run to store."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Sequence

from pmap_compat._tools.baseline.folder import Folder
from pmap_compat._tools.baseline.model import Call, Node
from pmap_compat._tools.baseline.plan import Plan
from pmap_compat._tools.baseline.values import agree


class Selection:
    """The first few calls of each function and, when comparing, those that the baseline has."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._lock = threading.Lock()
        self._numbers: Counter[tuple[int, str]] = Counter()
        self._uses: Counter[Hashable] = Counter()
        self._recorded: set[tuple[tuple[int, str], int]] = set()
        self._awaited: dict[tuple[int, str], list[Call]] = {}
        for part in Folder(plan.baseline[0]).load(plan.baseline[1]) if plan.baseline else ():
            for call in part.calls:
                self._recorded.add((call.key, call.number))
                if not part.totals[call.key].ordered and call.error is None:
                    self._awaited.setdefault(call.key, []).append(call)

    def admit(self, key: tuple[int, str], variant: Hashable) -> tuple[int, bool]:
        """Number a call, and say whether that alone is reason to store it.

        Each variant has its own allowance, or a busy lambda would use up that of all the others.
        """
        with self._lock:
            self._numbers[key] += 1
            self._uses[variant] += 1
            number, limit = self._numbers[key], self._plan.limits.calls
            is_early = limit is None or self._uses[variant] <= limit
            return number, is_early or (key, number) in self._recorded

    def awaits(self, key: tuple[int, str]) -> bool:
        """Whether the baseline has a call that only its inputs can identify, yet to be seen."""
        return bool(self._awaited.get(key))

    def claim(self, key: tuple[int, str], inputs: Sequence[Node]) -> bool:
        """Whether these are the inputs of such a call, which is then no longer awaited."""
        with self._lock:
            for position, call in enumerate(self._awaited.get(key, ())):
                if agree(call.inputs, inputs, self._plan.tolerance):
                    del self._awaited[key][position]
                    return True
        return False
