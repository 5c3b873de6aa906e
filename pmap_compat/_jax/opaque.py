"""Constants that XLA cannot fold into the kernels that use them."""

from __future__ import annotations

import jax
import numpy as np
from jax import lax
from jax.extend.core.primitives import cond_p

from pmap_compat._jax import BARRIER_PREVENTS_FUSION
from pmap_compat._jax.types import Value


def scalars(numbers: np.ndarray) -> list[Value]:
    if BARRIER_PREVENTS_FUSION:
        return lax.optimization_barrier(list(numbers))
    # Earlier compilers drop a barrier before they fuse, but after they simplify branches.
    # `lax.cond` and `lax.switch` would convert the index, in a kernel that has to be compiled.
    branches = tuple(jax.make_jaxpr(lambda n=n: list(n))() for n in (numbers, numbers * 0))
    return cond_p.bind(lax.optimization_barrier(np.int32(0)), branches=branches)
