"""`explain`: the plain `jit(shard_map)` that does what a pmapped function does."""

from __future__ import annotations

import types
from typing import Any

import jax

from pmap_compat import _jax
from pmap_compat._errors import UnsupportedJaxError
from pmap_compat._observers import Map
from pmap_compat._tools.trace.identity import map_of


def explain(f: Any, /, *args: Any, **kwargs: Any) -> str:
    """Write the `jax.jit(jax.shard_map(...))` that equals `f` on arguments like these.

    The source keeps pmap's layout and this number of devices. `plan_migration` writes the form
    that drops both. Nothing is compiled or run.

    Args:
      f: A pmapped function or method, or `jax.jit` of one.
      *args: Arguments of `f`, or `jax.ShapeDtypeStruct`s like them.
      **kwargs: The same for its keyword arguments.

    Returns:
      Source code. For a function `step` it defines `step_sharded`, which takes what `f` takes and
      calls the unmapped `step`. If the mapped callable is anything but a plain named function,
      such as a method, `partial(step, ...)` or `grad(step)`, the source calls it `fun`.

    Raises:
      TypeError: `f` is not pmapped.
      ValueError: The map has no such form: its body calls another pmap, it has more rows than
        devices, or a mesh cannot have its axis name.
      UnsupportedJaxError: JAX is older than 0.8.

    >>> import numpy as np, pmap_compat
    >>> def double(x):
    ...     return 2 * x
    >>> "def double_sharded(x):" in pmap_compat.explain(pmap_compat.pmap(double), np.ones(8))
    True
    """
    if _jax.LEGACY_ENGINE_IS_DEFAULT:
        raise UnsupportedJaxError(
            f"explain needs JAX 0.8 or newer, where pmap_compat runs the map; this is JAX "
            f"{jax.__version__}."
        )
    from pmap_compat._tools.migrate.explain import outline, source, survey

    f, map, args = resolve(f, args, "explain")
    f.trace(*args, **kwargs)  # for pmap's own errors about the arguments
    try:
        return source.write(outline.of_call(survey.survey(map, args, kwargs)))
    except survey.NoPlainForm as error:
        raise ValueError(f"explain: {error}") from None


def resolve(f: Any, args: tuple[Any, ...], caller: str) -> tuple[Any, Map, tuple[Any, ...]]:
    """A pmapped function, its map, and its arguments with a method's `self` among them."""
    if isinstance(f, types.MethodType):
        f, args = f.__func__, (f.__self__, *args)
    if (map := map_of(f)) is None:
        raise TypeError(
            f"{caller}: `f` must come from pmap_compat.pmap, or from jax.pmap under install(), but "
            f"is {f!r}."
        )
    return f, map, args
