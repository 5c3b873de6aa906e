"""Put settings into force in this process, without importing jax or NumPy."""

from __future__ import annotations

import atexit
from contextlib import AbstractContextManager, ExitStack, nullcontext

import pmap_compat
from pmap_compat._tools.launch.settings import Settings


def activate_from_environment() -> None:
    settings, undo = Settings.inherited(), ExitStack()
    _install(settings)  # for good: daemon threads and finalizers need the shim too
    _watch(settings, undo)
    atexit.register(undo.close)  # the first to register, so it runs after the program's handlers


def activate(settings: Settings, undo: ExitStack) -> None:
    undo.enter_context(_install(settings))
    _watch(settings, undo)


def _install(settings: Settings) -> AbstractContextManager[object]:
    if not settings.install:
        return nullcontext()
    return pmap_compat.install(aliases=settings.aliases, oversubscribe=settings.oversubscribe)


def _watch(settings: Settings, undo: ExitStack) -> None:
    # Each part is imported only if asked for: this runs at the start of every child process.
    if settings.report_spool:
        from pmap_compat._tools.report import reporting

        undo.enter_context(reporting(settings.report_spool))
    if settings.strict:  # after the report, which then lists the event that stopped the run
        undo.enter_context(pmap_compat.strict())
    if settings.call_spool:  # after install(), so as to wrap the `jax.pmap` that it leaves
        from pmap_compat._tools.baseline.plan import watch

        watch(settings.call_spool, undo)
