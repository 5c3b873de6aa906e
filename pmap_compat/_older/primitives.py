"""Parameters that primitives have gained. An interpreter's old rule for one cannot take them."""

from __future__ import annotations

from pmap_compat._older.versions import Version

_ACCURATE = "cbrt cos exp exp2 expm1 log log1p logistic rsqrt sin sqrt tan tanh"

# A primitive of jax.lax, its new parameter, and the first release in which that was seen.
NEW_PARAMETERS: list[tuple[str, str, Version]] = [
    *((f"{name}_p", "accuracy", (0, 8, 0)) for name in _ACCURATE.split()),
    ("erfc_p", "accuracy", (0, 12, 1)),
    ("dot_general_p", "out_sharding", (0, 8, 0)),
    ("reduce_sum_p", "out_sharding", (0, 8, 0)),
    ("rng_bit_generator_p", "out_sharding", (0, 8, 0)),
    ("mul_p", "out_dtype", (0, 10, 2)),
    ("top_k_p", "axis", (0, 9, 2)),
    ("top_k_p", "is_stable", (0, 12, 1)),
]
