"""`[tool.pmap-compat]` in the nearest pyproject.toml that has it."""

from __future__ import annotations

import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

_LISTS = ("select", "ignore", "exclude")
_KEYS = ("written-for", *_LISTS)
_MENTION = re.compile(r"""^[ \t]*\[?[ \t]*tool[ \t]*\.[ \t]*["']?pmap-compat|^\[tool\]""", re.M)


class UsageError(Exception):
    """The command line or the settings are wrong, so nothing is done."""


class Project(NamedTuple):
    file: Path
    table: dict[str, Any]


def nearest(folder: Path) -> Project | None:
    """The settings in `folder` or above it, up to the root of its repository."""
    folder = Path(os.path.abspath(folder))
    for place in (folder, *folder.parents):
        if (project := _load(place / "pyproject.toml")) or os.path.exists(place / ".git"):
            return project
    return None


def _load(path: Path) -> Project | None:
    if not os.path.isfile(path):
        return None
    try:
        data = path.read_bytes()
        # A file with nothing for us needs no TOML parser, and its faults are not ours to report.
        roughly = data.decode("utf-8-sig", "ignore").replace("\0", "").replace("\r", "\n")
        if not _MENTION.search(roughly):
            return None
        table = _parse_toml(data.decode("utf-8-sig")).get("tool", {}).get("pmap-compat")
        return None if table is None else Project(path, _validated(table))
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not valid UTF-8, which TOML requires") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        parser = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    except ImportError:
        raise ValueError("reading [tool.pmap-compat] on Python 3.10 needs tomli") from None
    return parser.loads(text)


def _validated(table: object) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError("[tool.pmap-compat] must be a table")
    for key, value in table.items():
        if key not in _KEYS:
            raise ValueError(f"[tool.pmap-compat] has no setting {key!r}, only {', '.join(_KEYS)}")
        if key not in _LISTS:
            if not isinstance(value, str):
                raise ValueError(f'{key} in [tool.pmap-compat] must be a string, like "0.4.38"')
        elif not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise ValueError(f"{key} in [tool.pmap-compat] must be a list of strings")
    return table
