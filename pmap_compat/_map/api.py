"""The public `pmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

import jax
from typing_extensions import ParamSpec, TypedDict, Unpack

from pmap_compat import _jax
from pmap_compat._errors import UnsupportedJaxError
from pmap_compat._jax.types import Device, PyTree
from pmap_compat._map import options

if TYPE_CHECKING or not _jax.LEGACY_ENGINE_IS_DEFAULT:
    from pmap_compat._map.function import PmapFunction


_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_OMITTED: Any = object()


class _Keywords(TypedDict, total=False):
    in_axes: PyTree
    out_axes: PyTree
    static_broadcasted_argnums: int | Iterable[int]
    devices: Sequence[Device] | None
    backend: str | None
    axis_size: int | None
    donate_argnums: int | Iterable[int]
    global_arg_shapes: None
    oversubscribe: bool
    rows_at_once: int | None


@overload
def pmap(
    fun: Callable[_Params, _Result],
    axis_name: Hashable | None = None,
    **keywords: Unpack[_Keywords],
) -> PmapFunction[_Params, _Result]: ...


@overload
def pmap(
    *, axis_name: Hashable | None = None, **keywords: Unpack[_Keywords]
) -> Callable[[Callable[_Params, _Result]], PmapFunction[_Params, _Result]]: ...


def pmap(
    fun: Callable[..., Any] = _OMITTED,
    axis_name: Hashable | None = None,
    *,
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    static_broadcasted_argnums: int | Iterable[int] = (),
    devices: Sequence[Device] | None = None,
    backend: str | None = None,
    axis_size: int | None = None,
    donate_argnums: int | Iterable[int] = (),
    global_arg_shapes: None = None,
    oversubscribe: bool = False,
    rows_at_once: int | None = None,
) -> Any:
    """Compile `fun` and run it once per row of its arguments, each row on a device of its own.

    A row is one index of the mapped axis: `x[0]`, `x[1]` and so on.

    Args:
      fun: A function of arrays, scalars and pytrees of them. Leave it out to get a decorator.
      axis_name: Any hashable, by which collectives such as `jax.lax.psum` name the mapped axis.
      in_axes: The axis to map over, or None to give a value whole to every row: one for all
        positional arguments, or a prefix tree of their tuple. Keyword arguments map over axis 0.
      out_axes: Where the mapped axis goes in the results, as a prefix tree of them. None takes
        the first row's value.
      static_broadcasted_argnums: Positional arguments that are hashable compile-time constants.
      devices: The devices to run on, in row order; with several processes, those of them all.
      backend: The platform whose devices to use, if `devices` is not given.
      axis_size: The number of rows over all processes.
      donate_argnums: Positional arguments whose buffers the results may reuse.
      global_arg_shapes: Must be None, as in the last legacy releases.
      oversubscribe: Accept any number of rows, by running several on each device.
      rows_at_once: How many of the rows that share a device run together; the others wait their
        turn, which saves memory. By default, as many as fit. It implies `oversubscribe`.

    Returns:
      The mapped function. On JAX 0.7 and older, that is the legacy `jax.pmap`'s own.

    Raises:
      TypeError: If `fun` is not callable, or an option has the wrong type.
      ValueError: From a call whose mapped sizes differ, or whose rows do not fit the devices.

    Example:
      >>> import jax, numpy as np
      >>> from pmap_compat import pmap
      >>> @pmap(axis_name="i")
      ... def share(x):
      ...     return x / jax.lax.psum(x, "i")
      >>> share(np.array([1.0, 3.0])).tolist()
      [0.25, 0.75]
    """
    if global_arg_shapes is not None:
        raise ValueError(
            "pmap: `global_arg_shapes` belonged to sharded_jit, which is gone. Leave it out."
        )
    arguments: dict[str, Any] = {
        "in_axes": in_axes,
        "out_axes": out_axes,
        "static_broadcasted_argnums": static_broadcasted_argnums,
        "devices": devices,
        "backend": backend,
        "axis_size": axis_size,
        "donate_argnums": donate_argnums,
    }
    sharing: dict[str, Any] = {
        "oversubscribe": oversubscribe or rows_at_once is not None,
        "rows_at_once": rows_at_once,
    }
    if fun is _OMITTED:
        return functools.partial(pmap, axis_name=axis_name, **sharing, **arguments)
    if not _jax.LEGACY_ENGINE_IS_DEFAULT:
        return PmapFunction(fun, options.parse(fun, axis_name, **sharing, **arguments))
    if sharing["oversubscribe"]:
        raise UnsupportedJaxError(
            "pmap: oversubscribe=True needs JAX 0.8 or newer, and so does `rows_at_once`. JAX "
            f"{jax.__version__} runs its own legacy engine, which takes one row per device. "
            "Upgrade JAX, or leave the option out."
        )
    return jax.pmap(fun, axis_name, **arguments)
