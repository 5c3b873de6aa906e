"""The observer of map calls, in both runs of `migrate`."""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import jax

from pmap_compat import _events
from pmap_compat._equality import odd_row
from pmap_compat._observers import Map
from pmap_compat._tools.migrate import traced_call, whole_batch
from pmap_compat._tools.migrate.facts import INNER, TRACED, Signature, WholeBatch
from pmap_compat._tools.migrate.results import MovedCall, Results, undonated
from pmap_compat._tools.migrate.watcher import Process
from pmap_compat._tools.trace import effects
from pmap_compat._tools.trace.flow import FlowListener
from pmap_compat._tools.trace.identity import identify
from pmap_compat._tools.trace.reading import to_host
from pmap_compat._tools.trace.top_level import TopLevel

_GRACE_SECONDS = 30
_MOST_TRACES = 16  # for one place: a factory's maps, or calls with other shapes or static values


@dataclasses.dataclass
class _JudgedTrace:
    signature: Signature
    judge: Callable[[], WholeBatch]


@dataclasses.dataclass
class _Place:
    """What is known of the maps that one place made for one function."""

    description: dict[str, Any]
    traces: dict[Hashable, _JudgedTrace] = dataclasses.field(default_factory=dict)
    inputs: set[Any] = dataclasses.field(default_factory=set)
    limit: str | None = None
    calls: int = 0


class CallObserver:
    def __init__(self, process: Process) -> None:
        self._process, self._settings = process, process.settings
        self._top_level = TopLevel()
        self._running = threading.local()
        self._places: dict[Hashable, _Place] = {}
        self._counts: Counter[str] = Counter()
        self._results = Results(process)

    def __call__(self, map: Map, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        flow = self._process.flow
        if "in_roles" in map.options:  # `as_pmap` has moved already
            return proceed(*args, **kwargs)
        if self._top_level.inside_call or self._top_level.is_traced():
            running = getattr(self._running, "map", None) if self._top_level.inside_call else None
            if flow and map is not running:  # It is the same map under `jit(pmap(f))`.
                self._place(flow, map).limit = INNER if running else TRACED
            return proceed(*args, **kwargs)
        self._running.map, name, inputs = map, identify(map.fun).name, (args, kwargs)
        if self._settings["original"] and map.options.get("donate_argnums", ()) != ():
            inputs = undonated(inputs)
        call = MovedCall(map, proceed, inputs)
        with self._top_level:
            if flow:
                result = self._follow(flow, map, lambda: proceed(*args, **kwargs), args, kwargs)
            else:
                result = proceed(*args, **kwargs)
            self._counts[name] += 1
            with self._process.spool.guard(f"note the result of {name}"), effects.silenced():
                result = self._results.take(name, self._counts[name], call, result)
        if self._counts[name] == self._settings["stop_after"]:
            self._stop()
        return result

    def _place(self, flow: FlowListener, map: Map) -> _Place:
        site, function = flow.site_of(map), identify(map.fun)
        if (key := (site, function, map.site)) not in self._places:
            self._places[key] = _Place({"site": site, "description": traced_call.description(map)})
        return self._places[key]

    def _follow(
        self, flow: FlowListener, map: Map, call: Callable[[], Any], args: Any, kwargs: Any
    ) -> Any:
        place, site = self._place(flow, map), flow.site_of(map)
        place.calls += 1
        static = map.options.get("static_broadcasted_argnums", ())
        leaves = jax.tree.leaves(([x for i, x in enumerate(args) if i not in static], kwargs))
        tokens = [flow.token_of(leaf) for leaf in leaves]
        # The call may donate them. Later calls are not read, since the answer is only a guess.
        differing = _differing(leaves) if place.calls <= _MOST_TRACES else []
        result = flow.tracing(site, call)
        try:
            with _events.muted(), effects.silenced():
                signature = self._signature(place, map, args, kwargs, result, differing)
        except Exception as error:
            place.limit = f"its trace could not be read ({str(error).partition(chr(10))[0]})"
            return result
        place.inputs.update(zip((leaf.path for leaf in signature.inputs), tokens))
        for leaf, value in zip(signature.outputs, jax.tree.leaves(result)):
            flow.give(value, ("result", site, leaf.path))
        return result

    def _signature(
        self, place: _Place, map: Map, args: Any, kwargs: Any, result: Any, differing: list[int]
    ) -> Signature:
        row, trace = traced_call.traced(map, args, kwargs)
        if trace.body not in place.traces:
            if len(place.traces) == _MOST_TRACES:
                raise ValueError(f"it was traced more than {_MOST_TRACES} times")

            def judge() -> WholeBatch:
                return whole_batch.judge(
                    trace.body, *whole_batch.find_batch(row, trace.body, differing)
                )

            place.traces[trace.body] = _JudgedTrace(
                traced_call.signature(row, trace, result), judge
            )
            row.arguments.leaves = []  # The program must be able to free them.
            row.arguments.tree = (), {}
        return place.traces[trace.body].signature

    def _stop(self) -> None:
        self._process.add("stopped")
        sys.stdout.flush()
        # SystemExit alone would leave a data loader's threads running, or end only this thread.
        timer = threading.Timer(_GRACE_SECONDS, self._process.leave)
        timer.daemon = True
        timer.start()
        raise SystemExit(0)

    def facts(self) -> dict[str, Any]:
        """The program has ended, so tracing its functions again can no longer disturb it."""
        maps = []
        for place in list(self._places.values()):
            with _events.muted(), effects.silenced(), self._top_level:
                traces = [(x.signature, _verdict(x)) for x in place.traces.values()]
            fields = {"inputs": list(place.inputs), "limit": place.limit, "calls": place.calls}
            maps.append({**place.description, **fields, "traces": traces})
        return {"maps": maps, "devices": jax.local_device_count()}


def _verdict(trace: _JudgedTrace) -> WholeBatch | None:
    """None where it is plain without a second trace that the devices act on their own."""
    signature = trace.signature
    has_own_results = any(-1 in sources for sources in signature.sources)
    if signature.rows == 1 or signature.has_inner_maps or has_own_results:
        return None
    try:
        return trace.judge()
    except Exception as error:
        return WholeBatch(f"its body could not be analysed ({type(error).__name__})", [], [])


def _differing(leaves: list[Any]) -> list[int]:
    found = (to_host(leaf) for leaf in leaves)
    return [i for i, x in enumerate(found) if x and odd_row(x[1])]
