"""`install()`: restoring the legacy pmap inside JAX itself, reversibly. Imports no jax."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable

from pmap_compat._errors import UnsupportedJaxError
from pmap_compat._import_hook import after_import
from pmap_compat._older import parse_version
from pmap_compat._patch.ledger import Ledger

_lock = threading.RLock()
_active: dict[str, _Group] = {}


class Installation:
    """What one call of `install` added. As a context manager, it removes just that on exit."""

    def __init__(self, groups: list[_Group]) -> None:
        self._groups = groups

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()

    def uninstall(self) -> None:
        with _lock:
            for group in reversed(self._groups):
                if _active.get(group.name) is group:
                    del _active[group.name]
                    group.undo()


def install(
    *, aliases: bool = False, oversubscribe: bool = False, written_for: str | None = None
) -> Installation:
    """Make `jax.pmap`, its removed companions and its outputs behave as they did in JAX 0.7.

    If jax is not imported yet, this takes effect right after it is. It touches no device, may be
    called repeatedly, and does nothing on a JAX that still has the legacy engine.

    Args:
      aliases: Also restore names that were only moved, such as `jax.tree_map`.
      oversubscribe: Give every pmap made from now on `oversubscribe=True`.
    """
    if written_for is not None:
        aliases = aliases or parse_version(written_for) < (0, 6, 0)
    wanted = {"pmap": True, "aliases": aliases, "oversubscribe": oversubscribe}
    with _lock:
        added = [_Group(name) for name, on in wanted.items() if on and name not in _active]
        installation = Installation(added)
        try:
            for group in added:
                _active[group.name] = group
                group.schedule()
        except BaseException:  # Such as our own warnings, where warnings are errors.
            installation.uninstall()
            raise
    return installation


def uninstall() -> None:
    """Undo every `install`. A name that someone else has patched since is left to them."""
    with _lock:
        Installation(list(_active.values())).uninstall()


def failures() -> dict[str, str]:
    """The restorations that this JAX refused, with the reason for each."""
    return {name: why for group in _active.values() for name, why in group.failures.items()}


class _Group:
    def __init__(self, name: str) -> None:
        self.name = name
        self.failures: dict[str, str] = {}
        self._ledgers: list[Ledger] = []
        self._cancel: Callable[[], None] = lambda: None

    def schedule(self) -> None:
        self._cancel = after_import("jax", self._apply)

    def undo(self) -> None:
        self._cancel()
        while self._ledgers:
            self._ledgers.pop().undo()

    def _apply(self) -> None:
        from pmap_compat import _jax

        if _jax.LEGACY_ENGINE_IS_DEFAULT:
            return
        from pmap_compat._patch.table import PATCHES

        for patch in PATCHES[self.name]:
            ledger = Ledger()
            self._ledgers.append(ledger)
            try:
                patch.apply(ledger)
            except UnsupportedJaxError as error:
                ledger.undo()
                self.failures[patch.restores] = str(error)
        for restores, reason in self.failures.items():
            version = sys.modules["jax"].__version__
            warnings.warn(
                f"pmap_compat.install() did not restore {restores}, because {reason}. The rest is "
                f"in place. Use a pmap_compat release that supports JAX {version}.",
                stacklevel=2,
            )
