"""A unified diff of a file's bytes, which `git apply` and `patch -p1` accept."""

from __future__ import annotations

import difflib
import io
import os
from collections.abc import Iterator
from pathlib import Path

from pmap_compat._tools.source.saving import Change


def unified(change: Change) -> Iterator[bytes]:
    """The lines of the patch. Paths below the working folder are relative to it."""
    path, before, after = change
    old, new = io.BytesIO(before or b"").readlines(), io.BytesIO(after).readlines()
    names = b"/dev/null" if before is None else _header("a", path), _header("b", path)
    for line in difflib.diff_bytes(difflib.unified_diff, old, new, *names):
        yield line.removesuffix(b"\n") + b"\n"
        if not line.endswith(b"\n"):
            yield b"\\ No newline at end of file\n"


def _header(side: str, path: Path) -> bytes:
    """A file's name, quoted as git quotes it."""
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    name = os.fsencode(f"{side}/{path.as_posix().lstrip('/')}")
    quoted = b"".join(b"\\%03o" % c if c < 32 or c in b'"\\\x7f' else b"%c" % c for c in name)
    if quoted != name:
        return b'"%s"' % quoted
    return name + b"\t" if b" " in name else name
