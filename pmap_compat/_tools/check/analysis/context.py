"""What is known of a file from outside it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from pmap_compat._older import Version
from pmap_compat._older.versions import NEWEST


class Context(NamedTuple):
    version: Version = NEWEST  # of the JAX that the file is to run on
    # The attributes of jax that other files replace for this one, each with such a file.
    patched: Callable[[], Mapping[str, str]] = dict
    # JAX's own name for a dotted name that another file passes on.
    in_jax: Callable[[str], str | None] = lambda name: None
    # The offsets just past the expressions at which a run read a row of a pmap's result.
    reads: frozenset[int] = frozenset()
    # Whether magics or other modules may use an import that looks unused.
    is_exporting: bool = False
