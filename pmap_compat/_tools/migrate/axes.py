"""The role of each leaf of a value, written as the shortest `in_axes` that says it."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

from pmap_compat._tools.trace.flow import Path

# The helper file's own words. A number is an axis that the program itself gave.
ROWS, REPLICATED, BATCH = "ROWS", "REPLICATED", "BATCH"
Roles = Mapping[Path, str]

_LONGEST_TUPLE = 8
_Label = TypeVar("_Label")


def of_axis(axis: int | None) -> str:
    return {0: ROWS, None: REPLICATED}.get(axis) or str(axis)


def parts(leaves: Mapping[Path, _Label]) -> dict[Hashable, dict[Path, _Label]]:
    """The leaves of each child, by their paths within it."""
    found: dict[Hashable, dict[Path, _Label]] = defaultdict(dict)
    for (key, *rest), label in leaves.items():
        found[key][tuple(rest)] = label
    return found


def spelled(roles: Roles, is_for_as_pmap: bool = False) -> str:
    """`as_pmap` needs a tuple of the right length, which parts without arrays leave open."""
    if len(kinds := set(roles.values()) or {ROWS}) == 1:
        return kinds.pop()
    inner = {key: spelled(part, is_for_as_pmap) for key, part in parts(roles).items()}
    if not is_for_as_pmap and all(type(key) is int and 0 <= key < _LONGEST_TUPLE for key in inner):
        # A part with no arrays, such as a static argument, has no axis.
        items = [inner.get(i, REPLICATED) for i in range(max(inner) + 1)]  # type: ignore[type-var,operator]
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    uniform = Counter(text for text in inner.values() if text[0] not in "({")
    usual = max(uniform, key=lambda text: (uniform[text], text == REPLICATED), default=None)
    items = [f"{_literal(key)}: {text}" for key, text in inner.items() if text != usual]
    rest = usual or ("None" if is_for_as_pmap else None)
    return "{" + ", ".join([*items, *([f"...: {rest}"] if rest else [])]) + "}"


def _literal(key: Hashable) -> str:
    return json.dumps(key) if type(key) is str and key.isascii() else ascii(key)
