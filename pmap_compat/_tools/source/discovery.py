"""Which files a folder stands for."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

_SUFFIXES = (".py", ".ipynb")
_NEVER_SOURCE = frozenset(
    {".git", ".hg", ".svn", ".ipynb_checkpoints", ".nox", ".tox", ".eggs"}
    | {"__pycache__", "__pypackages__", "node_modules", "site-packages", "dist-packages"}
)


def source_files(
    root: Path, excluded: Callable[[Path], bool], on_error: Callable[[OSError], None]
) -> Iterator[Path]:
    """The modules and notebooks under `root` in a stable order, or `root` if it is no folder."""
    if excluded(root):
        return
    if not os.path.isdir(root):
        yield root
        return
    ignored: set[Path] = set()
    for name, folders, files in os.walk(root, onerror=on_error):
        folder = Path(name)
        if folder == root or ".git" in folders or ".git" in files:
            ignored |= _git_ignored(folder)
        folders[:] = sorted(
            child
            for child in folders
            if child not in _NEVER_SOURCE
            and (path := folder / child) not in ignored
            and not _is_environment(path)
            and not excluded(path)
        )
        # Editors lock a file with a dangling link named .#file; macOS adds ._file on some disks.
        for child in sorted(files):
            wanted = child.lower().endswith(_SUFFIXES) and not child.startswith((".#", "._"))
            if wanted and (path := folder / child) not in ignored and not excluded(path):
                yield path


def _is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _git_ignored(folder: Path) -> set[Path]:
    """Empty outside a repository, without git, and for a folder that is itself ignored."""
    command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z"]
    command += ["--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        listing = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return set()
    return {folder / os.fsdecode(name) for name in listing.stdout.split(b"\0") if name}
