"""The rules. A code is never reused or renumbered: users have them in comments and settings."""

from __future__ import annotations

from collections.abc import Iterable

from pmap_compat._tools.check.findings import Rule
from pmap_compat._tools.check.rules import (
    device_put,
    first_row,
    host_stitching,
    lowered_pmap,
    manual_sharding,
    moved_name,
    nested_pmap,
    pmap_internals,
    pmap_sharding,
    removed_name,
    removed_option,
    stock_pmap,
)
from pmap_compat._tools.project import UsageError

RULES: dict[str, Rule] = {
    module.RULE.code: module.RULE
    for module in (
        stock_pmap,
        device_put,
        pmap_sharding,
        pmap_internals,
        removed_option,
        nested_pmap,
        first_row,
        lowered_pmap,
        manual_sharding,
        host_stitching,
        moved_name,
        removed_name,
    )
}


def lookup(word: str) -> Rule:
    """The rule with this code or name, in any case."""
    for rule in RULES.values():
        if word.strip().lower() in (rule.code.lower(), rule.name):
            return rule
    raise UsageError(f"there is no rule {word!r}; the codes are {min(RULES)} to {max(RULES)}")


def codes(words: Iterable[str]) -> frozenset[str]:
    return frozenset(lookup(word).code for word in words)
