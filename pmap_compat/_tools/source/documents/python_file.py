"""A Python module, decoded the way that the interpreter does it."""

from __future__ import annotations

import codecs
import re
import tokenize
from collections.abc import Sequence

from pmap_compat._tools.source.documents.document import Location
from pmap_compat._tools.source.errors import SourceError
from pmap_compat._tools.source.text import Edit, Text, apply_edits

_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|\Z)")


def decode(data: bytes, encoding: str) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        raise SourceError("saved as UTF-16 or UTF-32, which Python does not read; save it as UTF-8")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SourceError(
            f"line {line} is not valid {encoding.removesuffix('-sig')}; save the file as UTF-8"
        ) from None
    except (LookupError, ValueError):
        raise SourceError(f"cannot be decoded as {encoding}, the encoding it declares") from None


def _declared_encoding(data: bytes) -> str:
    # The declaration is ASCII, and other bytes on its line would stop detect_encoding.
    lines = (re.sub(rb"[\x80-\xff]", b"?", line[0]) for line in _LINE.finditer(data))
    if data.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    try:
        return tokenize.detect_encoding(lambda: next(lines, b""))[0]
    except (SyntaxError, ValueError) as error:
        raise SourceError(str(error)) from None


class PythonFile:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._encoding = "utf-8" if b"\0" in data[:8] else _declared_encoding(data)
        self.text = Text(decode(data, self._encoding))

    def locate(self, offset: int) -> Location:
        return Location(*self.text.locate(offset))

    def edited(self, edits: Sequence[Edit]) -> bytes:
        # Some encodings, cp932 among them, have two spellings for one character.
        if self.text.code.encode(self._encoding, "replace") != self._data:
            raise SourceError(
                f"not fixed: writing it as {self._encoding} would alter other bytes; "
                "save it as UTF-8"
            )
        return apply_edits(self.text.code, edits).encode(self._encoding)
