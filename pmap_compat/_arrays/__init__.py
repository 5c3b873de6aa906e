"""Arrays laid out as pmap lays them out, and the helpers that make and take them apart."""

import jax  # noqa: F401  # First, so that a pending install() finds none of our modules half loaded.
