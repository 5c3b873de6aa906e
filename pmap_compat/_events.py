"""What the shim does that stock JAX would not, announced to whoever listens.

Callers test `listeners` first, and only off the fast path, so that nobody pays for this unasked.
"""

from __future__ import annotations

import contextlib
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

REMEDIES = {
    "reshard": "place the argument first, with pmap_compat.shard or pmap_compat.replicate",
    "row-read": "read the row with pmap_compat.unreplicate, or all rows with jax.device_get",
    "mixed-placement": "bring the operands to the same devices with jax.device_put",
    "nesting": "merge the axes with pmap_compat.flatten_axes, or use a shard_map with two axes",
    "oversubscription": "map over the devices, and over the remaining rows with jax.vmap",
    "removed-name": "run `pmap-compat check --fix`, which names the replacement",
    "legacy-semantics": "keep pmap_compat.pmap here, or move to pmap_compat.explain's shard_map",
}


class Event(NamedTuple):
    kind: str  # a key of REMEDIES
    subject: str  # which argument, name or function
    file: str  # the nearest caller outside jax and this package
    line: int
    nbytes: int


class LegacyBehaviorError(RuntimeError):
    """Code under `strict()` relied on something that stock JAX does not do."""


listeners: list[Callable[[Event], None]] = []
on_listening: list[Callable[[], None]] = []  # Drops caches that would hide events.

_PACKAGE = os.path.dirname(__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep


class _Muting(threading.local):
    active = False


_muting = _Muting()


def emit(kind: str, subject: str, nbytes: int = 0) -> None:
    if listeners and not _muting.active:
        event = Event(kind, subject, *_call_site(), nbytes)
        for listener in tuple(listeners):
            listener(event)


@contextlib.contextmanager
def listening(listener: Callable[[Event], None]) -> Iterator[None]:
    """Tell `listener` of the events of every thread."""
    listeners.append(listener)
    for prepare in on_listening:
        prepare()
    try:
        yield
    finally:
        listeners.remove(listener)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Hide this thread's events, for work that is ours and not the program's."""
    previous, _muting.active = _muting.active, True
    try:
        yield
    finally:
        _muting.active = previous


def strict() -> contextlib.AbstractContextManager[None]:
    """Raise `LegacyBehaviorError` wherever the shim would do what stock JAX does not.

    It holds for every thread until the block ends.
    """
    return listening(_refuse)


def _refuse(event: Event) -> None:
    raise LegacyBehaviorError(
        f"{event.file}:{event.line}: {event.kind} ({event.subject}) relies on the legacy pmap, "
        f"which strict mode forbids. To remove it, {REMEDIES[event.kind]}."
    )


def _call_site() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back is not None and _is_plumbing(frame.f_code.co_filename, frame.f_globals):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _is_plumbing(file: str, namespace: dict[str, object]) -> bool:
    package = str(namespace.get("__name__")).partition(".")[0]
    if package in sys.stdlib_module_names and file.startswith((_STDLIB, "<frozen")):
        return True
    return package in ("jax", "jaxlib") or file.startswith(_PACKAGE)
