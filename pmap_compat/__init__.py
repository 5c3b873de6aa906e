"""Run programs written for the legacy `jax.pmap` on today's JAX. PYTEST_DONT_REWRITE"""

from __future__ import annotations

__version__ = "0.1.0"
