"""A live check of each behaviour that `install()` restores, on the devices at hand."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax


def _rows(width: int = 2) -> np.ndarray:
    count = jax.local_device_count()
    return np.arange(count * width, dtype=np.float32).reshape(count, width)


def _output() -> Any:
    return jax.pmap(lambda x: x)(_rows())


def _inputs_move() -> bool:
    committed = jax.device_put(_rows(), jax.local_devices()[-1])
    total = jax.pmap(lambda x: lax.psum(x, "i"), "i")(committed)
    return np.array_equal(np.asarray(total)[0], _rows().sum(0))


def _axes_follow_arguments() -> bool:
    add = jax.pmap(lambda nothing, pair: pair[0] + pair[1], in_axes=(None, 0))
    return np.array_equal(add(None, (_rows(), _rows())), 2 * _rows())


def _maps_nest() -> bool:
    inner = 2 if jax.local_device_count() % 2 == 0 else 1
    x = _rows(1).reshape(-1, inner)
    total = jax.pmap(jax.pmap(lambda v: lax.psum(v, ("i", "j")), "j"), "i")(x)
    return bool(np.all(np.asarray(total) == x.sum()))


def _put_functions_exist() -> bool:
    devices, functions = jax.local_devices(), importlib.import_module("jax")
    replicated = functions.device_put_replicated(np.float32(3), devices)
    sharded = functions.device_put_sharded(list(_rows()), devices)
    return np.array_equal(replicated, [3] * len(devices)) and np.array_equal(sharded, _rows())


def _sharding_is_recognised() -> bool:
    sharding = _output().sharding
    kind = importlib.import_module("jax.sharding").PmapSharding
    return isinstance(sharding, kind) and not sharding.is_fully_replicated


def _primitive_exists() -> bool:
    return importlib.import_module("jax.extend.core.primitives").xla_pmap_p.name == "xla_pmap"


def _option_reads_false() -> bool:
    return jax.config.values["jax_pmap_shmap_merge"] is False


def _rows_are_local() -> bool:
    row = _output()[len(_rows()) - 1]
    is_free = not row.committed and row.devices() == {jax.local_devices()[-1]}
    return is_free and np.array_equal(row, _rows()[-1])


def _outputs_mix() -> bool:
    total = _output() + jax.device_put(np.float32(1), jax.local_devices()[-1])
    return np.array_equal(total, _rows() + 1) and not (_output() + 1).committed


def _copies_stay() -> bool:
    output = _output()
    return copy.deepcopy(output).sharding == output.sharding


CHECKS: dict[str, Callable[[], bool]] = {
    "inputs move to their devices": _inputs_move,
    "in_axes follow arguments past an empty one": _axes_follow_arguments,
    "pmaps nest": _maps_nest,
    "device_put_replicated and device_put_sharded": _put_functions_exist,
    "PmapSharding": _sharding_is_recognised,
    "xla_pmap_p": _primitive_exists,
    "the jax_pmap_shmap_merge option": _option_reads_false,
    "x[i] reads one device": _rows_are_local,
    "outputs mix with committed arrays": _outputs_mix,
    "copies keep their placement": _copies_stay,
}
