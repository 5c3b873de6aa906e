"""`[tool.pmap-compat]` in the nearest pyproject.toml that has it."""

from __future__ import annotations

import fnmatch
import importlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pmap_compat._tools.lint.errors import UsageError
from pmap_compat._tools.lint.rules import RULES, codes

_KEYS = ("select", "ignore", "exclude")
_MENTION = re.compile(r"""^[ \t]*\[?[ \t]*tool[ \t]*\.[ \t]*["']?pmap-compat|^\[tool\]""", re.M)


@dataclass(frozen=True)
class Settings:
    root: Path = Path()
    select: frozenset[str] = frozenset(RULES)
    ignore: frozenset[str] = frozenset()
    exclude: tuple[str, ...] = ()

    def excludes(self, path: Path) -> bool:
        """A pattern matches a name at any depth, or a path from the root; folders count whole."""
        if not self.exclude:
            return False
        parts = path.relative_to(self.root).parts
        prefixes = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
        for pattern in self.exclude:
            candidates = prefixes if "/" in pattern.rstrip("/") else parts
            if fnmatch.filter(candidates, pattern.removeprefix("./").strip("/")):
                return True
        return False


class SettingsFinder:
    """Each file takes the settings nearest to it, so the projects of a monorepo keep their own."""

    def __init__(self, select: frozenset[str] | None, ignore: frozenset[str]) -> None:
        self._select, self._ignore = select, ignore
        self._by_folder: dict[Path, Settings] = {}

    def codes_for(self, path: Path) -> frozenset[str]:
        if self._select is not None:
            return self._select - self._ignore
        settings = self._nearest(Path(os.path.abspath(path)).parent)
        return settings.select - settings.ignore - self._ignore

    def excludes(self, path: Path) -> bool:
        path = Path(os.path.abspath(path))
        return self._nearest(path.parent).excludes(path)

    def _nearest(self, folder: Path) -> Settings:
        if folder not in self._by_folder:
            settings = _load(folder / "pyproject.toml")
            if settings is None:
                is_top = folder == folder.parent or os.path.exists(folder / ".git")
                settings = Settings() if is_top else self._nearest(folder.parent)
            self._by_folder[folder] = settings
        return self._by_folder[folder]


def _load(path: Path) -> Settings | None:
    if not os.path.isfile(path):
        return None
    try:
        data = path.read_bytes()
        # A file with nothing for us needs no TOML parser, and its faults are not ours to report.
        if not _MENTION.search(data.decode("utf-8-sig", "ignore").replace("\0", "")):
            return None
        table = _parse_toml(data.decode("utf-8-sig")).get("tool", {}).get("pmap-compat")
        return None if table is None else _validated(path.parent, table)
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not valid UTF-8, which TOML requires") from None
    except (OSError, ValueError, RecursionError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        parser = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    except ImportError:
        raise UsageError("reading [tool.pmap-compat] on Python 3.10 needs tomli") from None
    return parser.loads(text)


def _validated(root: Path, table: object) -> Settings:
    if not isinstance(table, dict):
        raise UsageError("[tool.pmap-compat] must be a table")
    for key, value in table.items():
        if key not in _KEYS:
            raise UsageError(f"[tool.pmap-compat] has no setting {key!r}, only {', '.join(_KEYS)}")
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise UsageError(f"{key} in [tool.pmap-compat] must be a list of strings")
    select, ignore = codes(table.get("select", RULES)), codes(table.get("ignore", ()))
    return Settings(root, select, ignore, tuple(table.get("exclude", ())))
