"""Requirements on NumPy, SciPy and JAX itself that today's JAX cannot meet."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import NamedTuple

from pmap_compat._older import Version
from pmap_compat._tools.check.installed.distributions import normalized

Release = tuple[int, ...]

_OF_NEWEST_JAX = ["ml_dtypes>=0.5.0", "numpy>=2.2", "scipy>=1.15"]
_CLAUSE = re.compile(r"(===?|~=|<=?|>=?)\s*v?(\d+(?:\.\d+)*)(\.\*)?")
_PYTHON = re.compile(r"""python_(?:full_)?version\s*([<>=!]=?)\s*["'](\d+(?:\.\d+)*)""")
_ORDERS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


class Pin(NamedTuple):
    requirement: str  # as the distribution wrote it
    needed: str  # what today's JAX needs instead


def floors(version: Version, is_installed: bool) -> dict[str, Release]:
    """The oldest release of each package that goes with this JAX."""
    requirements = (metadata.requires("jax") or []) if is_installed else _OF_NEWEST_JAX
    found = {name: floor(requirements, name) for name in ("ml-dtypes", "numpy", "scipy")}
    return found | {"jax": version, "jaxlib": version}


def floor(requirements: list[str], package: str) -> Release:
    """The oldest release of `package` that these requirements allow."""
    bounds = [
        release(number)
        for name, clauses in _in_force(requirements)
        for order, number, _ in _CLAUSE.findall(clauses)
        if name == package and not order.startswith("<")
    ]
    return max(bounds, default=())


def broken(requirements: list[str], oldest: Mapping[str, Release]) -> Iterator[Pin]:
    for name, clauses in _in_force(requirements):
        if name in oldest and any(_excludes(c, oldest[name]) for c in _CLAUSE.findall(clauses)):
            yield Pin(f"{name}{clauses}", needed(name, oldest[name]))


def needed(name: str, oldest: Release) -> str:
    return f"{name}>={'.'.join(map(str, oldest))}"


def release(text: str) -> Release:
    numbers = re.match(r"\d+(\.\d+)*", text)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def is_below(first: Release, second: Release) -> bool:
    return first + (0,) * len(second) < second + (0,) * len(first)


def _excludes(clause: tuple[str, str, str], oldest: Release) -> bool:
    """Whether a clause allows nothing from `oldest` on."""
    order, number, wildcard = clause
    bound = release(number)
    if order == "~=" or wildcard:
        prefix = bound if wildcard else bound[:-1]
        return prefix < oldest[: len(prefix)]
    if order == "<":
        return not is_below(oldest, bound)
    return not order.startswith(">") and is_below(bound, oldest)


def _in_force(requirements: list[str]) -> Iterator[tuple[str, str]]:
    """The name and clauses of each that is not for an extra, or for another Python."""
    for requirement in requirements:
        text, _, marker = requirement.partition(";")
        parts = re.fullmatch(r"\s*([\w.-]+)\s*(?:\[.*\])?(.*)", text)
        if parts and "extra" not in marker and any(map(_suits_python, marker.split(" or "))):
            yield normalized(parts[1]), re.sub(r"[\s()]", "", parts[2])


def _suits_python(marker: str) -> bool:
    return all(
        getattr(operator, _ORDERS[order])(sys.version_info[: len(release(number))], release(number))
        for order, number in _PYTHON.findall(marker)
        if order in _ORDERS
    )
