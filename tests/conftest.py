import os

# Before jax is imported. The flag works on every supported JAX, and GPU runs ignore it.
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")
