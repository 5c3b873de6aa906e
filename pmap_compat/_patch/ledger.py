"""A record of changes to other people's objects, from which they can be undone."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Ledger:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def set(self, owner: Any, name: Any, value: Any) -> None:
        """Set an attribute, or an entry if `owner` is a dict."""
        # Read from vars(): getattr would find inherited names, and those of a module __getattr__.
        is_table = isinstance(owner, dict)
        put = owner.__setitem__ if is_table else functools.partial(setattr, owner)
        remove = owner.__delitem__ if is_table else functools.partial(delattr, owner)

        def current() -> Any:
            return (owner if is_table else vars(owner)).get(name, _ABSENT)

        def restore() -> None:
            if current() is value:
                remove(name) if previous is _ABSENT else put(name, previous)

        previous = current()
        put(name, value)
        self.on_undo(restore)

    def wrap(self, hook: Any, wrapper: Callable[..., Any]) -> None:
        """Replace a hook's function by `wrapper`, which takes the original first.

        Arguments that `wrapper` has no parameter for, such as those that a newer JAX adds, go
        past it to the original.
        """
        original = hook.value
        _, *parameters = inspect.signature(wrapper).parameters.values()
        named = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        kinds = {p.kind for p in parameters}
        most = sys.maxsize if inspect.Parameter.VAR_POSITIONAL in kinds else len(named)
        takes_keywords = inspect.Parameter.VAR_KEYWORD in kinds

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if len(args) <= most and (takes_keywords or not kwargs):
                return wrapper(original, *args, **kwargs)
            if len(args) < len(named):
                call = inspect.signature(original).bind(*args, **kwargs)
                args, kwargs = call.args, call.kwargs
            known, unknown = (kwargs, {}) if takes_keywords else ({}, kwargs)

            def with_the_rest(*passed: Any, **passed_by_name: Any) -> Any:
                return original(*passed, *args[most:], **passed_by_name, **unknown)

            return wrapper(with_the_rest, *args[:most], **known)

        self.set(hook.owner, hook.name, patched)

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
