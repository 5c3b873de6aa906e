"""Names for the JAX values whose classes are private, or differ between the supported releases."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeAlias

AxisName: TypeAlias = Hashable
Aval: TypeAlias = Any  # the type of an array: `jax.core.ShapedArray`, or one that acts like it
Device: TypeAlias = Any  # `jax.Device`
DType: TypeAlias = Any  # a NumPy dtype, or that of a random key
Equation: TypeAlias = Any  # `jax.extend.core.JaxprEqn`
Jaxpr: TypeAlias = Any  # open or closed; JAX 0.12 has one class for both
Mesh: TypeAlias = Any  # `jax.sharding.Mesh` or `AbstractMesh`
Params: TypeAlias = dict[str, Any]  # those of an equation
PyTree: TypeAlias = Any
PyTreeDef: TypeAlias = Any
Sharding: TypeAlias = Any  # `jax.sharding.Sharding`, mostly a `NamedSharding`
Value: TypeAlias = Any  # a JAX or NumPy array, a Python scalar, or a tracer
