"""End a program that died on something that JAX removed with the way to get it back."""

from __future__ import annotations

import atexit
import functools
import sys
import traceback
from types import ModuleType
from typing import NoReturn

from pmap_compat import _events, _older
from pmap_compat._tools.launch.settings import Settings

_JAX = ("jax", "jaxlib")


def hint_at_exit() -> None:
    """At exit and not in `sys.excepthook`, which programs replace, and which is not the end."""
    stock_exit, handled = sys.exit, list[BaseException]()

    # Hydra and others print the exception themselves, and exit while they are handling it.
    @functools.wraps(stock_exit)
    def exit(status: object = None, /) -> NoReturn:
        error = sys.exc_info()[1]
        handled[:] = [error] if status and error else []
        stock_exit(status)  # type: ignore[arg-type]

    def say() -> None:
        error = getattr(sys, "last_value", None)
        trace = getattr(sys, "last_traceback", None)
        # pytest and debuggers also set these, for an error that the program outlived.
        was_fatal = error is not None and trace is not None and trace.tb_frame.f_back is None
        for fatal in [error] if was_fatal else handled:
            if closing := hint(fatal):
                print(closing, file=sys.stderr)

    sys.exit = exit
    atexit.register(say)


def hint(error: BaseException | None) -> str | None:
    if not isinstance(error, Exception) or "jaxlib" not in sys.modules:
        return None
    advice = _older.hint(error) or _upgrade(error)
    # If the option that it names is in force already, the cause lies elsewhere.
    version = Settings.inherited().written_for
    in_force = "`pmap-compat run` restores", f"--written-for {version}` restores"
    return (
        None if not advice or any(way in advice for way in in_force) else f"pmap-compat: {advice}"
    )


def _upgrade(error: Exception) -> str | None:
    """For a library that misses a name which no table lists, as most private ones are."""
    if isinstance(error, AttributeError):
        owner = getattr(error, "obj", None)
        module = owner.__name__ if isinstance(owner, ModuleType) else None
    else:
        module = error.name if isinstance(error, ImportError) else None
    frames = traceback.walk_tb(error.__traceback__)
    packages = [_events.dependency(frame.f_code.co_filename) for frame, _ in frames]
    package = next((p for p in reversed(packages) if p not in (*_JAX, "pmap_compat")), None)
    if str(module).partition(".")[0] not in _JAX or package is None:
        return None
    return (
        f"{package} needs a part of {module} that this JAX lacks and nothing restores. Upgrade "
        f"{package}; `pmap-compat check --installed` lists every such package."
    )
