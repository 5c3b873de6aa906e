"""The only place that reaches into private JAX or looks at its version.

`table` lists every private name. The plain path needs none of them.
"""

from __future__ import annotations

import importlib
import re
from typing import Any

import jax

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
