"""Writing changed source files: all of them or none, and never over somebody else's edit."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pmap_compat._tools.files import draft_beside, writing_like
from pmap_compat._tools.source.errors import SourceError


class Change(NamedTuple):
    path: Path
    before: bytes | None  # None for a file that is to be created
    after: bytes


def save_all(changes: Sequence[Change]) -> None:
    """Make every change, or raise a `SourceError` and leave every file as it was.

    All that needs room on the disk is written first, the old contents too. What remains, and what
    undoing takes, is renaming. So a read-only file is replaced too, and stays read-only.
    """
    with _stop_signals_held(), contextlib.ExitStack() as drafts, contextlib.ExitStack() as undo:
        staged = []
        for change in changes:
            with _blaming(change.path):
                path = Path(os.path.realpath(change.path))
                new = _draft(path, change.after, drafts)
                old = None if change.before is None else _draft(path, change.before, drafts)
                staged.append((change, path, new, old))
        for change, path, new, old in staged:
            with _blaming(change.path):
                _confirm_unchanged(change)
                os.replace(new, path)
            undo.callback(*((os.replace, old, path) if old else (os.unlink, path)))
        undo.pop_all()


def _draft(path: Path, data: bytes, drafts: contextlib.ExitStack) -> Path:
    draft = drafts.enter_context(draft_beside(path))
    with writing_like(path, draft) as file:
        file.write(data)
    return draft


def _confirm_unchanged(change: Change) -> None:
    path = change.path
    if (path.read_bytes() if path.exists() else None) != change.before:
        raise SourceError(f"not written: {path} changed in the meantime; run the command again")


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceError(f"not written: {path}: {error.strerror}") from None


@contextlib.contextmanager
def _stop_signals_held() -> Iterator[None]:
    """Ctrl-C and its like take effect when the block has ended."""
    names = ("SIGINT", "SIGTERM", "SIGHUP")
    held: list[int] = []
    try:
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():  # No other gets signals.
                for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
                    before = signal.signal(number, lambda number, _: held.append(number))
                    restore.callback(signal.signal, number, before)
            yield
    finally:
        for number in held:
            signal.raise_signal(number)
