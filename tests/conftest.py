import os

import pytest

import pmap_compat

# Before jax is imported. The flag works on every supported JAX, and GPU runs ignore it.
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")


@pytest.fixture
def installed():
    with pmap_compat.install():
        yield
