"""The only place that reaches into private JAX or looks at its version.

Every private name is fetched through `find` (there is a public fallback) or `require` (there is a
clear error), so a JAX that moves one never breaks the import of this package.
"""

from __future__ import annotations

import importlib
import re
from typing import Any

import jax

from pmap_compat._errors import UnsupportedJaxError

VERSION = tuple(int(part) for part in re.findall(r"\d+", jax.__version__)[:3])
LEGACY_ENGINE_IS_DEFAULT = VERSION < (0, 8)


def find(path: str) -> Any:
    """The object at `module:attribute.attribute` below `jax._src`, or None."""
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(f"jax._src.{module}")
        for attribute in filter(None, attributes.split(".")):
            found = getattr(found, attribute)
    except (ImportError, AttributeError):
        return None
    return found


def require(path: str) -> Any:
    """Like `find`, but a missing object raises `UnsupportedJaxError` when it is used."""
    found = find(path)
    return _Missing(path) if found is None else found


class _Missing:
    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedJaxError(
            f"pmap_compat needs jax._src.{self._path.replace(':', '.')}, which JAX "
            f"{jax.__version__} does not have. Upgrade pmap_compat, or install jax<=0.12.1."
        )

    __getattr__ = __call__
