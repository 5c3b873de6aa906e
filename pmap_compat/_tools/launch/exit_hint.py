"""End a program that died on something that JAX removed with the way to get it back."""

from __future__ import annotations

import atexit
import functools
import sys
from typing import NoReturn

from pmap_compat import _older
from pmap_compat._tools.launch.settings import Settings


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
    text = Settings.inherited().written_for
    # An old library can fail on today's Python before it has imported jax.
    if not isinstance(error, Exception) or not (text or "jaxlib" in sys.modules):
        return None
    advice = _older.hint(error, _older.parse_version(text) if text else None)
    # Plain `run` is in force already, so then the cause lies elsewhere.
    return (
        None if not advice or "`pmap-compat run` restores" in advice else f"pmap-compat: {advice}"
    )
