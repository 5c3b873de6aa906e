"""`explain`: the plain `jit(shard_map)` that does what a pmapped function does."""

from __future__ import annotations

import types
from typing import Any

import jax

from pmap_compat import _jax
from pmap_compat._errors import UnsupportedJaxError


def explain(f: Any, /, *args: Any, **kwargs: Any) -> str:
    """Source code for the `jax.jit(jax.shard_map(...))` that equals `f` on arguments like these.

    For a function `step` it defines `step_sharded`, which takes what `f` takes and calls the
    unmapped `step` (named `fun`, if it has no usable name). Nothing is compiled or run, and the
    arguments may be `jax.ShapeDtypeStruct`s.
    """
    if _jax.LEGACY_ENGINE_IS_DEFAULT:
        raise UnsupportedJaxError(
            f"explain needs JAX 0.8 or newer, where pmap_compat runs the map; this is JAX "
            f"{jax.__version__}."
        )
    from pmap_compat._tools.explain import outline, source

    if isinstance(f, types.MethodType):
        f, args = f.__func__, (f.__self__, *args)
    return source.write(outline.of_call(f, args, kwargs))
