"""Find the counters of a function: integers and keys that each call advances, whatever the data.

Rounding cannot reach them. So one that differs at a sampled call shows a fault in the calls before
it, such as an optimizer that was reset, even though the floats beside it could pass as drift.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

from pmap_compat._tools.compare.comparator import epsilon
from pmap_compat._tools.compare.model import Nodes, SampledCall, StoredArray
from pmap_compat._tools.compare.nodes import is_identical


def astray(
    candidates: Mapping[str, set[str]],
    partner: SampledCall,
    live: SampledCall,
    needs: Callable[[str], frozenset[str]],
) -> list[str]:
    """The paths, as inputs and as results, of the counters that `live` has left elsewhere than its
    `partner` did. `candidates` come from `advancing`, and `needs` gives the inputs of a result."""
    expected, results = _discrete(partner.outputs), _discrete(live.outputs)
    differing = {p for p in expected.keys() & results if not is_identical(expected[p], results[p])}
    if not differing:
        return []
    feeders = {
        path: {result for result in equal & results.keys() if path in needs(result)}
        for path, equal in candidates.items()
    }
    return sorted(
        found
        for path, own in feeders.items()
        if own & differing and _is_closed(path, feeders, needs)
        for found in (path, *own)
    )


def advancing(recorded: Sequence[SampledCall]) -> dict[str, set[str]]:
    """For each input that changes from call to call, the results that it always takes over.

    This goes by value, since a program may copy its state between calls.
    """
    found: dict[str, set[str]] = {}
    for call, following in itertools.pairwise(recorded):
        if following.number != call.number + 1:
            continue
        inputs, results = _discrete(call.inputs), _discrete(call.outputs)
        for path, array in _discrete(following.inputs).items():
            has_moved = path in inputs and not is_identical(inputs[path], array)
            equal = {p for p, x in results.items() if has_moved and is_identical(x, array)}
            found[path] = found.get(path, equal) & equal
    return found


def _is_closed(
    path: str, feeders: Mapping[str, set[str]], needs: Callable[[str], frozenset[str]]
) -> bool:
    """Whether an input follows from nothing but its kind, as a key does that folds in a step."""
    reached, waiting = {path}, [path]
    while waiting:
        results = feeders.get(waiting.pop())
        if not results:
            return False
        more = {needed for result in results for needed in needs(result)} - reached
        reached |= more
        waiting += more
    return True


def _discrete(nodes: Nodes) -> dict[str, StoredArray]:
    return {node.path: node.array for node in nodes if node.array and not epsilon(node.kind)}
