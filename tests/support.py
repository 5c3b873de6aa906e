"""What the tests share."""

import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pmap_compat import UnsupportedJaxError
from pmap_compat._arrays import virtual
from pmap_compat._jax import LEGACY_ENGINE_IS_DEFAULT as ON_LEGACY
from pmap_compat._jax.extras import is_plain

ROOT = Path(__file__).parent.parent
needs_our_engine = pytest.mark.skipif(ON_LEGACY, reason="this JAX runs its own legacy engine")
needs_checkify = pytest.mark.xfail(
    is_plain() and not ON_LEGACY,
    reason="public JAX cannot teach checkify a primitive",
    raises=UnsupportedJaxError,
    strict=True,
)
needs_real_devices = pytest.mark.skipif(
    virtual.wanted.count is not None, reason="it asks which device or buffer holds a value"
)


def legacy_fails(cause):
    """For a test whose answer comes from NumPy, since the legacy engine has no right one."""
    return pytest.mark.xfail(ON_LEGACY, reason=f"the legacy engine {cause}", strict=True)


def ramp(*shape, dtype=np.float32):
    return np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)


def devices(*ids):
    return [jax.devices()[i] for i in ids]


def device_ids(array):
    return [shard.device.id for shard in array.addressable_shards]


def is_on(array, ids):
    """Whether a row that was read from an output lies on these devices, or they are virtual."""
    return device_ids(array) == ids or virtual.wanted.count is not None


def pointers(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


def on_mesh(x, ids, *spec):
    mesh = Mesh(np.array(devices(*ids)), ("x",))
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))


def identity(x):
    return x


def plus_total(x):
    return x + lax.psum(x, "i")


def assert_close(got, wanted):
    """Equal structure and shapes, and values to float32 precision."""

    def compare(a, b):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(np.asarray(a, complex), np.asarray(b, complex), 2e-5, 1e-6)

    jax.tree.map(compare, got, wanted)


class Counted:
    """A function that counts how often it is traced."""

    def __init__(self, function=identity):
        self.function, self.traces = function, 0

    def __call__(self, *args, **kwargs):
        self.traces += 1
        return self.function(*args, **kwargs)


def run_python(*arguments, devices=8, check=True):
    env = os.environ | {
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        "JAX_PLATFORMS": "cpu",
    }
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240, cwd=ROOT)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
