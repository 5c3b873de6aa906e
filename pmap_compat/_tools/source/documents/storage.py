"""Reading a file within the size limits, and replacing it without ever leaving half of one."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from pmap_compat._tools.files import replacing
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


def replace(path: Path, before: bytes, after: bytes) -> None:
    def confirm() -> None:
        if path.read_bytes() != before:
            raise SourceError("not fixed: the file changed while it was being checked")

    try:
        if not path.stat().st_mode & 0o222 or not os.access(path, os.W_OK):
            raise SourceError("not fixed: the file is read-only")
        with replacing(path, confirm) as file:
            file.write(after)
    except OSError as error:
        raise SourceError(f"not fixed: cannot be written: {error.strerror}") from None
