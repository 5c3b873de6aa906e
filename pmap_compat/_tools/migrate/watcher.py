"""Plan from the first calls of each pmapped function, and hand the plans to the launcher."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import jax

from pmap_compat._observers import Map
from pmap_compat._tools.migrate.explain.survey import split_arguments
from pmap_compat._tools.migrate.plan import MigrationPlan
from pmap_compat._tools.migrate.planner import Planner, empty_plan
from pmap_compat._tools.trace.identity import identify, is_alike
from pmap_compat._tools.trace.spool import Spool
from pmap_compat._tools.trace.top_level import TopLevel

_MOST_VARIANTS = 8  # for one line: a factory's maps, or calls with other shapes or static values
_GRACE_SECONDS = 30
_TRACED = (
    "it was called only under jit, grad or another transformation, where it has no values. Call "
    "pmap_compat.plan_migration on it with real arguments."
)


@dataclasses.dataclass
class _Variant:
    map: Map
    signature: Any
    planner: Planner | None  # dropped with its samples once it has seen enough
    calls: int = 0
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class Watcher:
    def __init__(self, spool: Spool, settings: dict[str, Any]) -> None:
        self._spool, self._file = spool, spool.new_file(".plans")
        self._wanted, self._stop_after = settings["calls"], settings["stop_after"]
        self._directory = settings["directory"]
        self._top_level = TopLevel()
        self._variants: dict[Hashable, list[_Variant]] = defaultdict(list)
        self._counts: Counter[Hashable] = Counter()
        self._noted: set[Hashable] = set()

    def __call__(self, map: Map, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._top_level.inside_call or "in_roles" in map.options:  # `as_pmap` has moved already
            return proceed(*args, **kwargs)
        line = identify(map.fun), map.site
        if self._top_level.is_traced():
            self._note(line, "traced", map, _TRACED)
            with self._top_level.call():
                return proceed(*args, **kwargs)
        variant = None
        with self._spool.guard(f"watch a call of {line[0].name}"):
            variant = self._variant(line, map, args, kwargs)
        with self._top_level.call():
            result = self._call(variant, proceed, args, kwargs)
        self._counts[line] += 1
        if self._counts[line] == self._stop_after:
            self._stop(result)
        return result

    def _variant(self, line: Hashable, map: Map, args: Any, kwargs: Any) -> _Variant | None:
        dynamic, statics = split_arguments(map, args, kwargs)
        leaves, structure = jax.tree.flatten(dynamic)
        shapes = [getattr(leaf, "shape", ()) for leaf in leaves]
        # An unhashable static value is the call's own error, or a compiled call left them out.
        signature = (
            structure,
            shapes,
            [x if isinstance(x, Hashable) else None for x in statics.values()],
        )
        known = self._variants[line]
        for variant in known:
            if is_alike(variant.map, map) and variant.signature == signature:
                return variant
        if len(known) == _MOST_VARIANTS:
            problem = (
                f"it has more than {_MOST_VARIANTS} variants, and the later ones were not watched."
            )
            self._note(line, "more", map, problem)
            return None
        known.append(_Variant(map, signature, Planner(map, self._directory)))
        return known[-1]

    def _call(
        self, variant: _Variant | None, proceed: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if variant is not None and variant.planner is not None:
            with variant.lock:
                if (planner := variant.planner) is not None:
                    try:
                        result = planner.watch(proceed, args, kwargs)
                    except BaseException:  # The call is at fault, so it says nothing for the plan.
                        planner.has_given_up = False
                        raise
                    variant.calls += 1
                    if variant.calls == self._wanted or planner.has_given_up:
                        variant.planner = None
                    self._write(str(id(variant)), planner.plan)
                    return result
        return proceed(*args, **kwargs)

    def _note(self, line: Hashable, kind: str, map: Map, problem: str) -> None:
        if (line, kind) not in self._noted:
            self._noted.add((line, kind))
            self._write(f"{kind} {len(self._noted)}", empty_plan(map, self._directory, problem))

    def _write(self, key: str, plan: MigrationPlan) -> None:
        with self._spool.guard("hand over a plan"), self._file.open("ab", buffering=0) as file:
            file.write(f"{json.dumps([key, dataclasses.asdict(plan)])}\n".encode())

    def _stop(self, result: Any) -> None:
        jax.block_until_ready(result)  # Other processes may be waiting in its collectives.
        with self._spool.guard("say that the program was stopped"):
            self._spool.new_file(".stopped").touch()
        sys.stdout.flush()
        # SystemExit alone would leave a data loader's threads running, or end only this thread.
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()
        raise SystemExit(0)
