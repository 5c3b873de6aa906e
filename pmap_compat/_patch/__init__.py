"""`install()`: restoring the legacy pmap inside JAX itself, reversibly. Imports no jax."""

from __future__ import annotations

import numbers
import sys
import threading
import warnings
from typing import Any

from pmap_compat._errors import UnsupportedJaxError
from pmap_compat._import_hook import after_import, import_first
from pmap_compat._older import format_version, parse_version
from pmap_compat._patch.ledger import Ledger
from pmap_compat._patch.older import python_and_numpy

_MOST_VIRTUAL_DEVICES = 4096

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
    *,
    aliases: bool = False,
    oversubscribe: bool = False,
    written_for: str | None = None,
    virtual_devices: int | None = None,
    rows_at_once: int | None = None,
) -> Installation:
    """Make `jax.pmap`, its removed companions and its outputs behave as they did in JAX 0.7.

    Call it before the program imports its libraries or sets JAX's options. If jax is not imported
    yet, it takes effect right after jax is. It touches no device and may be called repeatedly. On
    a JAX that still has the legacy engine, only `written_for` has an effect.

    Args:
      aliases: Also restore every name that was only moved, such as `jax.tree_map`.
      oversubscribe: Give every pmap made from now on `oversubscribe=True`.
      written_for: The version of the JAX that the program last ran on, such as `"0.4.38"`. The
        names, modules, keywords and defaults of that version come back too, as far as today's JAX
        has an equivalent for them.
      virtual_devices: How many devices the program is to see, whatever the number of real ones.
        It then gives the numbers that it gives on so many real devices.
      rows_at_once: The `rows_at_once` of every pmap made from now on that has none of its own.

    Returns:
      A context manager that undoes what this call added. Its `uninstall()` does the same.

    Raises:
      TypeError: `written_for` is not a string, or a count is not an int.
      ValueError: `written_for` is not a JAX version, a count is out of range, or another value of
        the same argument is in force already.

    Example:
      >>> import jax, pmap_compat
      >>> with pmap_compat.install(written_for="0.4.38"):
      ...     jax.tree_map(abs, {"w": -2})
      {'w': 2}
    """
    groups = [_Group("pmap")]
    groups += [_Group("aliases")] * bool(aliases) + [_Group("oversubscribe")] * bool(oversubscribe)
    if virtual_devices is not None:
        groups.append(_counted("virtual_devices", virtual_devices, _MOST_VIRTUAL_DEVICES))
    if rows_at_once is not None:
        groups.append(_counted("rows_at_once", rows_at_once, sys.maxsize))
    if written_for is not None:  # Last, since it wraps some of what the others put in place.
        groups.append(_Group("written_for", parse_version(written_for)))
    with _lock:
        for group in groups:
            if (current := _active.get(group.name, group)).arguments != group.arguments:
                raise ValueError(
                    f"install: `{group.name}` is {group.value}, but {current.value} is in force "
                    f"already, perhaps from `--{group.name.replace('_', '-')}`. A process can have "
                    "only one: give the same value in both places, or call uninstall() first."
                )
        added = [group for group in groups if group.name not in _active]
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
    """Undo every `install`. It does nothing if there was none.

    A name that someone else has patched since is left to them, and so is an option that the
    program has set since. What a module has imported by name in the meantime stays with it.

    Example:
      >>> import jax, pmap_compat
      >>> _ = pmap_compat.install()
      >>> pmap_compat.uninstall()
      >>> jax.pmap is pmap_compat.pmap
      False
    """
    with _lock:
        Installation(list(_active.values())).uninstall()


def failures() -> dict[str, str]:
    """The restorations that this JAX refused, with the reason for each."""
    return {name: why for group in _active.values() for name, why in group.failures.items()}


def _counted(name: str, count: Any, most: int) -> _Group:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"install: `{name}` must be an int or None, but got {count!r}.")
    if not 1 <= int(count) <= most:
        limit = "at least 1" if int(count) < 1 else f"at most {most}"
        raise ValueError(f"install: `{name}` must be {limit}, but got {count}.")
    return _Group(name, int(count))


class _Group:
    """The patches that one argument of `install` asks for."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.arguments = name, arguments
        self.failures: dict[str, str] = {}
        self._ledgers: list[Ledger] = []
        self._waiting = Ledger()

    @property
    def value(self) -> str:
        (value,) = self.arguments
        return format_version(value) if self.name == "written_for" else str(value)

    def schedule(self) -> None:
        if self.name == "written_for":  # Libraries may need these before they import jax.
            python_and_numpy.restore(self.arguments[0], self._waiting)
        # Pickles and libraries may ask for this module before anything has imported jax.
        self._waiting.on_undo(import_first("jax", before="jaxlib.xla_extension"))
        self._waiting.on_undo(after_import("jax", self._apply))

    def undo(self) -> None:
        self._waiting.undo()
        while self._ledgers:
            self._ledgers.pop().undo()

    def _apply(self) -> None:
        from pmap_compat import _jax

        if self.name == "virtual_devices":
            from pmap_compat._patch import virtual_devices

            self._ledgers.append(Ledger())
            virtual_devices.show(self.arguments[0], self._ledgers[-1])
            return
        if _jax.LEGACY_ENGINE_IS_DEFAULT and self.name != "written_for":
            return
        from pmap_compat._patch import patches

        for patch in getattr(patches, f"for_{self.name}")(*self.arguments):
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
