"""pmap: from a Python function to a `jit(shard_map)` program. See docs/architecture.md."""

import os

import jax  # noqa: F401  # First, so that a pending install() finds none of our modules half loaded.

from pmap_compat._jax import tracing
from pmap_compat._map.api import pmap

__all__ = ["pmap"]

tracing.hide_frames(os.path.dirname(__file__))
