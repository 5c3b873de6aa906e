"""`jax.experimental.host_callback` as its last releases had it: a front for `io_callback`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TextIO

import jax
import numpy as np
from jax.experimental import io_callback


def id_tap(
    tap_func: Callable[..., None],
    arg: Any,
    *,
    result: Any = None,
    tap_with_device: bool = False,
    device_index: int = 0,
) -> Any:
    _refuse_device("id_tap", "tap_with_device", tap_with_device)
    # Unlike `io_callback`, this one may be differentiated, as taps could be.
    jax.debug.callback(lambda values: tap_func(_on_host(values), ()), arg)
    return arg if result is None else result


def id_print(
    arg: Any,
    *,
    result: Any = None,
    tap_with_device: bool = False,
    device_index: int = 0,
    output_stream: TextIO | None = None,
    threshold: int = 1024,
    **labels: object,
) -> Any:
    def show(values: Any, transforms: object) -> None:
        heading = [" ".join(f"{k}: {v}" for k, v in sorted(labels.items()))] if labels else []
        with np.printoptions(threshold=threshold):
            (output_stream or sys.stdout).write("\n".join([*heading, f"{values}\n"]))

    return id_tap(show, arg, result=result, tap_with_device=tap_with_device)


def call(
    callback_func: Callable[..., Any],
    arg: Any,
    *,
    result_shape: Any = None,
    call_with_device: bool = False,
    device_index: int = 0,
) -> Any:
    _refuse_device("call", "call_with_device", call_with_device)
    shapes = jax.eval_shape(lambda x: x, result_shape)
    return io_callback(lambda values: callback_func(_on_host(values)), shapes, arg)


def barrier_wait(logging_name: str | None = None) -> None:
    jax.effects_barrier()


def _on_host(values: Any) -> Any:
    return jax.tree_util.tree_map(np.asarray, values)


def _refuse_device(function: str, keyword: str, wanted: bool) -> None:
    if wanted:
        raise NotImplementedError(
            f"host_callback.{function}: `{keyword}` cannot be restored, because callbacks are no "
            "longer told their device. Pass jax.lax.axis_index(axis_name) as part of `arg`."
        )
