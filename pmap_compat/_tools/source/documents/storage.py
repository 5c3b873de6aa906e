"""Reading a source file within the size limits."""

from __future__ import annotations

import stat
from pathlib import Path

from pmap_compat._tools.source.errors import SourceError

MODULE_LIMIT = 64 << 20
NOTEBOOK_LIMIT = 256 << 20  # mostly images, which are not parsed as Python


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def read(path: Path) -> bytes:
    limit = NOTEBOOK_LIMIT if is_notebook(path) else MODULE_LIMIT
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise SourceError("not a regular file")
        if status.st_size > limit:
            raise SourceError(f"{status.st_size:,} bytes is over the limit of {limit >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise SourceError(f"cannot be read: {error.strerror}") from None
