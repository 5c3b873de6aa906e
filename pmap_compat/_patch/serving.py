"""Answering for names and modules that JAX no longer has."""

from __future__ import annotations

import dis
import importlib.abc
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

from pmap_compat._errors import UnsupportedJaxError
from pmap_compat._events import emit
from pmap_compat._import_hook import after_import, withdraw
from pmap_compat._patch.ledger import Ledger

Supplier = Callable[[], Any]
_IMPORT_STAR = ("IMPORT_STAR", "CALL_INTRINSIC_1")  # Before Python 3.12, and from it on.
_served: defaultdict[str, list[Callable[[], Iterable[str]]]] = defaultdict(list)


def serve(
    ledger: Ledger,
    module_name: str,
    names: Mapping[str, Supplier],
    replace: bool = False,
    refusals: Mapping[str, str] | None = None,
) -> None:
    """Answer for `names` where the module no longer does; with `replace`, even where it does.

    `refusals` has the error messages for names that stay missing. A module that is not imported
    yet is served once it is.
    """
    names, refusals = dict(names), dict(refusals or {})
    # If someone wraps the module's `__getattr__` after us, ours stays in the chain.
    ledger.on_undo(names.clear)
    ledger.on_undo(refusals.clear)
    _list_names(ledger, module_name, names.keys)

    def attach() -> None:
        module = sys.modules[module_name]
        for name in names.keys() & vars(module).keys() if replace else ():
            ledger.set(module, name, names[name]())
        ledger.set(module, "__getattr__", _module_getattr(module, names, replace, refusals))

    ledger.on_undo(after_import(module_name, attach))


def _module_getattr(
    module: ModuleType, names: Mapping[str, Supplier], replace: bool, refusals: Mapping[str, str]
) -> Callable[[str], Any]:
    original = vars(module).get("__getattr__")

    def __getattr__(name: str) -> Any:
        caller = sys._getframe(1)
        if name == "__all__" and instruction(caller) in _IMPORT_STAR:
            return _starred(module)
        try:
            if original is None or (replace and name in names):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return original(name)
        except AttributeError:
            if name in refusals:
                raise _refusal(module, name, refusals[name], caller) from None
            if name not in names:
                raise
        try:
            value = names[name]()
        except UnsupportedJaxError as error:
            raise _refusal(module, name, f"{error}.", caller) from None
        if instruction(caller) not in _IMPORT_STAR:
            emit("removed-name", f"{module.__name__}.{name}")
        return value

    # JAX's own deprecation warnings must still point at the user's line. In looking for that line,
    # `warnings` passes over just those frames whose file name has these words.
    file = f"{__file__} (transparent, like importlib._bootstrap)"
    __getattr__.__code__ = __getattr__.__code__.replace(co_filename=file)
    return __getattr__


def instruction(frame: FrameType) -> str:
    """The name of the bytecode that `frame` is running."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _starred(module: ModuleType) -> list[str]:
    """The names that `from module import *` gives, with those that we answer for."""
    served = [name for names in _served[module.__name__] for name in names()]
    return [name for name in [*vars(module), *served] if not name.startswith("_")]


def _list_names(ledger: Ledger, module_name: str, names: Callable[[], Iterable[str]]) -> None:
    _served[module_name].append(names)
    ledger.on_undo(lambda: _served[module_name].remove(names))


def _refusal(module: ModuleType, name: str, why: str, caller: FrameType) -> Exception:
    # `from module import name` would replace an AttributeError by a message of its own.
    if instruction(caller) == "IMPORT_FROM":
        message = f"cannot import name {name!r} from {module.__name__!r}: {why}"
        return ImportError(message, name=module.__name__)
    return AttributeError(f"module {module.__name__!r} has no attribute {name!r}: {why}")


def add_module(ledger: Ledger, name: str, source: Supplier | None = None) -> None:
    """Make a module importable, if it is not. It has the attributes of what `source` gives."""
    if name in sys.modules or _is_on_disk(name):
        return
    module = ModuleType(name, f"{name}, as restored by pmap_compat.")
    module.__spec__ = ModuleSpec(name, _Existing(module), is_package=True)
    module.__path__ = []

    def __getattr__(attribute: str) -> Any:
        if attribute == "__all__" and instruction(sys._getframe(1)) in _IMPORT_STAR:
            return _starred(module)
        if source is None or attribute.startswith("__"):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        value = getattr(source(), attribute)
        emit("removed-name", f"{name}.{attribute}")
        return value

    vars(module)["__getattr__"] = __getattr__
    ledger.set(sys.modules, name, module)
    if source is not None:
        _list_names(ledger, name, lambda: dir(source()))
    parent, _, child = name.rpartition(".")
    serve(ledger, parent, {child: lambda: module})


def _is_on_disk(name: str) -> bool:
    """Unlike `importlib.util.find_spec`, this imports no parent."""
    package, *parts = name.split(".")
    folder = sys.modules[package].__path__[0]
    return PathFinder.find_spec(name, [os.path.join(folder, *parts[:-1])]) is not None


class _Existing(importlib.abc.Loader):
    """For an import that was already searching when its module was added."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        pass


def refuse_modules(ledger: Ledger, refusals: Mapping[str, str]) -> None:
    """Give these messages to imports of modules that stay missing."""
    finder = _Refuser(refusals)
    sys.meta_path.append(finder)
    ledger.on_undo(lambda: withdraw(finder))


class _Refuser(importlib.abc.MetaPathFinder):
    def __init__(self, refusals: Mapping[str, str]) -> None:
        self._refusals = refusals

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        # `importlib.util.find_spec` only asks, and has to get None.
        if fullname in self._refusals and sys._getframe(2).f_code.co_name != "find_spec":
            message = f"No module named {fullname!r}: {self._refusals[fullname]}"
            raise ModuleNotFoundError(message, name=fullname)
