"""One baseline file: a header, array data, a JSON index, the index's length and a checksum.

A zip archive would leave some of its own bytes unchecked, and could unpack to any size.
"""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path

from pmap_compat._tools.compare.codec import Encoder, decode_recording
from pmap_compat._tools.compare.model import BaselineError, Recording
from pmap_compat._tools.files import map_file, replacing

VERSION = 2

# The zero byte tells git that the file is binary, so that it leaves line ends alone.
_HEADERS = {b"pmap-compat baseline %d\n\0" % n: n for n in range(1, VERSION + 1)}
_HEADER = max(_HEADERS, key=_HEADERS.__getitem__)
_ANY_HEADER = re.compile(rb"pmap-compat baseline (\d{1,9})(\r?\n)")
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 32
_LARGEST_INDEX = 256 * 2**20
_REMEDY = "Restore it from version control, or record it again."


def write(path: Path, recording: Recording) -> None:
    checksum = hashlib.sha256()
    with replacing(path) as file:

        def put(data: bytes | memoryview) -> None:
            checksum.update(data)
            file.write(data)

        put(_HEADER)
        index = json.dumps(Encoder(put).recording(recording), separators=(",", ":")).encode()
        if len(index) > _LARGEST_INDEX:
            raise BaselineError(
                f"the recording has too many leaves: its index would pass the limit of "
                f"{_LARGEST_INDEX >> 20} MiB. Store fewer calls of each function."
            )
        put(index)
        put(len(index).to_bytes(_LENGTH_BYTES, "little"))
        file.write(checksum.digest())


def read(path: Path) -> Recording:
    if not path.is_file():  # opening a pipe would wait for ever
        raise BaselineError(f"{path} is not a regular file. {_REMEDY}")
    try:
        content = map_file(path)
    except OSError as error:
        raise BaselineError(f"cannot read {path}: {error.strerror}") from None
    _check_header(path, bytes(content[:64]))
    try:
        return _parse(content)
    except (ValueError, RecursionError) as error:
        raise BaselineError(f"{path} is damaged: {error}. {_REMEDY}") from None


def _check_header(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise BaselineError(f"{path} is a Git LFS pointer. Fetch its content with `git lfs pull`.")
    if any(header.startswith(start) for header in _HEADERS):
        raise BaselineError(f"{path} is damaged: it is truncated. {_REMEDY}")
    match = _ANY_HEADER.match(start)
    if match and int(match[1]) > VERSION:
        raise BaselineError(
            f"{path} has format version {int(match[1])}, and this pmap_compat reads up to version "
            f"{VERSION}. Upgrade pmap_compat, or record the baseline again with this release."
        )
    if match and match[2] == b"\r\n":
        raise BaselineError(
            f"{path} is damaged: its line ends were converted. Put `*.baseline binary` in "
            f".gitattributes. {_REMEDY}"
        )
    if not start.startswith(tuple(_HEADERS)):
        raise BaselineError(f"{path} does not begin as a baseline does. {_REMEDY}")


def _parse(content: memoryview) -> Recording:
    checked, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if hashlib.sha256(checked).digest() != checksum:
        raise ValueError("its checksum is wrong, so it was truncated or altered")
    body = checked[len(_HEADER) : -_LENGTH_BYTES]
    length = int.from_bytes(checked[-_LENGTH_BYTES:], "little")
    if not 0 < length <= min(len(body), _LARGEST_INDEX):
        raise ValueError("the length of its index is impossible")
    version = _HEADERS[bytes(content[: len(_HEADER)])]
    return decode_recording(json.loads(str(body[-length:], "utf-8")), body[:-length], version)
