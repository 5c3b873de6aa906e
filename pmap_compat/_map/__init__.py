"""pmap: from a Python function to a `jit(shard_map)` program. See docs/architecture.md."""

import os

import jax  # noqa: F401  # First, so that a pending install() finds none of our modules half loaded.
from jax.extend import source_info_util

from pmap_compat._map.api import pmap

__all__ = ["pmap"]

source_info_util.register_exclusion(os.path.dirname(__file__))  # Profiles name the user's lines.
