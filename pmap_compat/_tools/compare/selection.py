"""Which calls of a run to store, and which recorded function and call each stands for."""

from __future__ import annotations

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from pmap_compat._observers import Map
from pmap_compat._tools.compare.capture import walk
from pmap_compat._tools.compare.folder import Folder
from pmap_compat._tools.compare.model import Call, Node
from pmap_compat._tools.compare.relayout import fits
from pmap_compat._tools.compare.task import Task
from pmap_compat._tools.compare.values import agree
from pmap_compat._tools.trace.identity import identify, is_alike, stem
from pmap_compat._tools.trace.reading import shape_of
from pmap_compat._tools.trace.tap import has_moved

_Key = tuple[int, str]  # a process and a function

# A loop may map a new lambda at every step. Past this many, the maps of one line share a quota.
_MOST_MAPS_PER_LINE = 32


class Selection:
    """The first few calls of each map and, when comparing, those that the baseline has."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._lock = threading.Lock()
        self._numbers: Counter[tuple[_Key, bool]] = Counter()
        self._uses: Counter[Hashable] = Counter()
        self._lines: dict[Hashable, list[Map]] = defaultdict(list)
        self._quotas: weakref.WeakKeyDictionary[Map, Hashable] = weakref.WeakKeyDictionary()
        self._names: weakref.WeakKeyDictionary[Map, str] = weakref.WeakKeyDictionary()
        self._recorded: dict[_Key, dict[int, Call]] = {}
        self._awaited: dict[_Key, list[Call]] = {}
        for part in Folder(task.baseline[0]).load(task.baseline[1]) if task.baseline else ():
            for call in part.calls:
                self._recorded.setdefault(call.key, {})[call.number] = call
                if not part.totals[call.key].ordered and call.error is None:
                    self._awaited.setdefault(call.key, []).append(call)

    def name_for(self, map: Map, args: Any, kwargs: Any) -> str | None:
        """The name to count a call under; None for a `jit` that is no recorded function."""
        if map in self._names:
            return self._names[map]
        own = identify(map.fun).name
        if not has_moved(map) and "in_roles" not in map.options:  # which `as_pmap` has
            return own
        process = jax.process_index()
        names = [name for p, name in self._recorded if p == process and stem(name) == stem(own)]
        if own not in names or own.endswith("<lambda>"):  # The name alone says too little.
            names = [name for name in names if self._fitting((process, name), args, kwargs)]
        if own not in names and len(names) != 1:
            return None if has_moved(map) else own
        return self._names.setdefault(map, own if own in names else names[0])

    def admit(self, key: _Key, map: Map, ordered: bool) -> tuple[int, int, bool]:
        """A call's number among its kind and overall, and whether that is reason to store it."""
        with self._lock:
            moved, quota = has_moved(map), (self._quota(map), ordered)
            self._numbers[key, moved] += 1
            self._uses[quota] += 1
            number, limit = self._numbers[key, moved], self._task.limits.calls
            overall = number + self._numbers[key, not moved]
            is_early = limit is None or self._uses[quota] <= limit
            recorded = self._recorded.get(key, ())
            return number, overall, is_early or number in recorded or overall in recorded

    def same_call(self, call: Call) -> Call | None:
        return self._recorded.get(call.key, {}).get(call.overall)

    def partner(self, call: Call, args: Any, kwargs: Any) -> Call | None:
        """A recorded call whose layout suits a moved one: best, the one of the same number."""
        same = self.same_call(call)
        if same is not None and call.key not in self._awaited:
            return same
        return self._fitting(call.key, args, kwargs) or same

    def awaits(self, key: _Key) -> bool:
        """Whether the baseline has a call that only its inputs can identify, yet to be seen."""
        return bool(self._awaited.get(key))

    def claim(self, key: _Key, inputs: Sequence[Node]) -> bool:
        """Whether these are the inputs of such a call, which is then no longer awaited."""
        with self._lock:
            for position, call in enumerate(self._awaited.get(key, ())):
                if agree(call.inputs, inputs, self._task.tolerance):
                    del self._awaited[key][position]
                    return True
        return False

    def _fitting(self, key: _Key, args: Any, kwargs: Any) -> Call | None:
        nodes = *walk(args, "args"), *walk(kwargs, "kwargs")
        shapes = {path: shape_of(x) for path, x, is_leaf in nodes if is_leaf}
        for call in self._recorded.get(key, {}).values():
            arrays = {node.path: node.array.shape for node in call.inputs if node.array}
            known = {node.path for node in call.inputs}
            same_leaves = arrays.keys() <= shapes.keys() <= known
            if same_leaves and all(fits(shapes[path], shape) for path, shape in arrays.items()):
                return call
        return None

    def _quota(self, map: Map) -> Hashable:
        """Each map has its own, or a busy one would use up that of all the others."""
        if map not in self._quotas:
            line = identify(map.fun), map.site
            known = self._lines[line]
            place = next((i for i, other in enumerate(known) if is_alike(map, other)), len(known))
            if place == len(known) < _MOST_MAPS_PER_LINE:
                known.append(map)
            self._quotas[map] = line, place
        return self._quotas[map]
