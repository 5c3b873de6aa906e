"""The installed distributions and their Python files."""

from __future__ import annotations

import json
import re
import sys
import urllib.parse
import urllib.request
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from pmap_compat._tools.source.documents.discovery import source_files

_TEST = re.compile(r"(^|/)(tests/|test_(?!util)[^/]*$|conftest\.py$)|_test\.py$")


def by_name(folders: Sequence[Path]) -> dict[str, metadata.Distribution]:
    """Those in `folders`, or with none, those that this Python would import."""
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions(path=[str(f) for f in folders] or sys.path):
        try:
            names = distribution.metadata.get_all("Name")
        except (AttributeError, TypeError, OSError, ValueError):  # after an interrupted uninstall
            continue
        if names:
            found.setdefault(normalized(names[0]), distribution)
    return found


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name.lower())


def modules(distribution: metadata.Distribution) -> dict[str, Path] | None:
    """Its files by relative name, if it lists them. No program of the user's runs its tests."""
    if folder := _editable_folder(distribution):
        paths = source_files(folder, lambda _: False, lambda _: None)
        files = {path.relative_to(folder).as_posix(): path for path in paths}
    elif listed := distribution.files:
        files = {file.as_posix(): Path(str(distribution.locate_file(file))) for file in listed}
    else:
        return None
    return {
        name: path
        for name, path in sorted(files.items())
        if name.endswith(".py") and not _TEST.search(name) and path.exists()
    }


def _editable_folder(distribution: metadata.Distribution) -> Path | None:
    try:
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin["dir_info"]["editable"]:
            return Path(urllib.request.url2pathname(urllib.parse.urlsplit(origin["url"]).path))
    except (ValueError, LookupError, TypeError):
        pass
    return None
