"""A Python module, decoded the way that the interpreter does it."""

from __future__ import annotations

import tokenize
from collections.abc import Sequence

from pmap_compat._tools.source.documents.document import Location
from pmap_compat._tools.source.errors import SourceError
from pmap_compat._tools.source.text import Edit, Text, apply_edits


class PythonFile:
    def __init__(self, data: bytes) -> None:
        self._data = data
        lines = (line.decode(errors="replace").encode() for line in data.splitlines(True))
        try:
            self._encoding = tokenize.detect_encoding(lines.__next__)[0]
            self.text = Text(data.decode(self._encoding))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise SourceError(
                f"line {line} is not valid {error.encoding}; save the file as UTF-8, and not as "
                "UTF-16 or in a Windows code page"
            ) from None
        except (SyntaxError, LookupError, ValueError) as error:
            raise SourceError(f"the encoding that it declares cannot be used: {error}") from None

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
