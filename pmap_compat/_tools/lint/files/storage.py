"""Reading a file within the size limits, and replacing it without ever leaving half of one."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from pmap_compat._tools.lint.errors import SourceError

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
    target = path.resolve()  # a link stays a link
    try:
        status = target.stat()
        if not status.st_mode & 0o222 or not os.access(target, os.W_OK):
            raise SourceError("not fixed: the file is read-only")
        handle, temporary = tempfile.mkstemp(dir=target.parent, prefix=".pmap-compat-")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(after)
                file.flush()
                os.fsync(handle)
            if hasattr(os, "chown"):
                with contextlib.suppress(OSError):  # only root may give a file away
                    os.chown(temporary, status.st_uid, status.st_gid)
            os.chmod(temporary, stat.S_IMODE(status.st_mode))
            if target.read_bytes() != before:
                raise SourceError("not fixed: the file changed while it was being checked")
            os.replace(temporary, target)
        finally:
            Path(temporary).unlink(missing_ok=True)
    except OSError as error:
        raise SourceError(f"not fixed: cannot be written: {error.strerror}") from None
