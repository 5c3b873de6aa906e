"""What old libraries need of Python and NumPy, which today's JAX forces users to upgrade too.

Each is restored for the JAX releases that could run beside it. Imports neither jax nor numpy.
"""

from __future__ import annotations

import collections
import collections.abc
import dataclasses
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pmap_compat._import_hook import after_import
from pmap_compat._older import Version
from pmap_compat._older.behaviours import changed_behaviours
from pmap_compat._patch.ledger import Ledger


def restore(version: Version, ledger: Ledger) -> None:
    for entry in changed_behaviours():
        if entry.name in PATCHES and entry.existed_in(version):
            PATCHES[entry.name](ledger)


def _abstract_collections(ledger: Ledger) -> None:
    _add(ledger, collections, {n: vars(collections.abc)[n] for n in collections.abc.__all__})


def _unhashable_defaults(ledger: Ledger) -> None:
    """From Python 3.11 a dataclass refuses any unhashable default, not just a list, dict or set."""
    stock = dataclasses._get_field  # type: ignore[attr-defined]

    def get_field(cls: type, name: str, *args: Any) -> Any:
        given: Any = getattr(cls, name, None)
        field = given if isinstance(given, dataclasses.Field) else dataclasses.field(default=given)
        default = field.default
        try:
            return stock(cls, name, *args)
        except ValueError:
            if type(default).__hash__ is not None or isinstance(default, (list, dict, set)):
                raise
        # Let Python describe the field with a harmless default, and then put the real one in.
        field.default = None
        setattr(cls, name, field)
        described = stock(cls, name, *args)
        described.default = default
        return described

    ledger.set(dataclasses, "_get_field", get_field)


def _wrappers_without_type_parameters(ledger: Ledger) -> None:
    """From Python 3.12 `update_wrapper` copies one more attribute, which Equinox 0.9 refuses."""
    function = functools.update_wrapper
    stock: Any = function.__defaults__
    assigned, updated = stock
    function.__defaults__ = tuple(name for name in assigned if name != "__type_params__"), updated
    ledger.on_undo(lambda: setattr(function, "__defaults__", stock))


def _builtin_aliases(np: Any) -> dict[str, Any]:
    return {"complex": complex, "float": float, "int": int, "object": object, "str": str}


def _names_of_numpy_1(np: Any) -> dict[str, Any]:
    def issctype(rep: Any) -> bool:
        return isinstance(rep, (type, np.dtype)) and np.dtype(rep).kind != "O"

    renamed = {
        "alltrue": "all",
        "complex_": "complex128",
        "cumproduct": "cumprod",
        "float_": "float64",
        "product": "prod",
        "round_": "round",
        "row_stack": "vstack",
        "sometrue": "any",
        "string_": "bytes_",
        "trapz": "trapezoid",
        "unicode_": "str_",
        **dict.fromkeys(["Inf", "Infinity", "PINF", "infty"], "inf"),
        **dict.fromkeys(["NAN", "NaN"], "nan"),
    }
    errors = "AxisError", "ComplexWarning", "RankWarning", "VisibleDeprecationWarning"
    return {
        **{old: getattr(np, new, None) for old, new in renamed.items()},
        **{name: getattr(getattr(np, "exceptions", np), name, None) for name in errors},
        "NINF": -np.inf,
        "NZERO": -0.0,
        "PZERO": 0.0,
        "issctype": issctype,
    }


def _in_numpy(names: Callable[[Any], dict[str, Any]], ledger: Ledger) -> None:
    def add() -> None:
        _add(ledger, sys.modules["numpy"], names(sys.modules["numpy"]))

    ledger.on_undo(after_import("numpy", add))


def _add(ledger: Ledger, module: ModuleType, names: dict[str, Any]) -> None:
    for name in names.keys() - vars(module).keys():
        ledger.set(module, name, names[name])


PATCHES: dict[str, Callable[[Ledger], None]] = {
    "collections has Mapping and its kin, as in Python 3.9": _abstract_collections,
    "dataclasses take an array as a default, as in Python 3.10": _unhashable_defaults,
    "functools copies no __type_params__, as in Python 3.10": _wrappers_without_type_parameters,
    "numpy has float and int, as in NumPy 1.23": functools.partial(_in_numpy, _builtin_aliases),
    "numpy has float_ and product, as in NumPy 1": functools.partial(_in_numpy, _names_of_numpy_1),
}
