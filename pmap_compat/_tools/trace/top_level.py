"""Tell the calls that have values from those under a transformation or inside another call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.core


class TopLevel(threading.local):
    def __init__(self) -> None:
        self.inside_call = False
        with jax.core.eval_context():
            self._untraced = _trace_state()

    def is_traced(self) -> bool:
        return _trace_state() != self._untraced

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        self.inside_call = True
        try:
            yield
        finally:
            self.inside_call = False


def _trace_state() -> object:
    home: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
    return home.get_opaque_trace_state(None)
