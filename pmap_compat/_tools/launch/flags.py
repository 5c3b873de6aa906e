"""Options shared by the command line and the pytest plugin."""

from __future__ import annotations

import argparse
from pathlib import Path

from pmap_compat._older import parse_version
from pmap_compat._tools import project

WRITTEN_FOR = (
    "the JAX version that the program last ran on, such as 0.4.38: restore the names, keywords and "
    "defaults of that version. `none` overrules written-for in pyproject.toml"
)

_NONE = "none"
_MOST_CPU_DEVICES = 4096  # each has threads of its own


def device_count(word: str) -> int:
    count = positive_integer(word)
    if count > _MOST_CPU_DEVICES:
        raise argparse.ArgumentTypeError(f"{word} is past the limit of {_MOST_CPU_DEVICES} devices")
    return count


def positive_integer(word: str) -> int:
    if not (word.isdecimal() and len(word) < 19 and int(word) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {word!r}")
    return int(word)


def jax_version(word: str) -> str:
    try:
        if word != _NONE:
            parse_version(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return word


def written_for(given: str | None, *folders: Path) -> str | None:
    """The version that an option gave, or else the settings nearest to one of `folders`."""
    for folder in folders:
        if given is None and (found := project.nearest(folder)) and "written-for" in found.table:
            try:
                given = jax_version(found.table["written-for"])
            except argparse.ArgumentTypeError as error:
                raise project.UsageError(f"{found.file}: {error}") from None
    return None if given == _NONE else given
