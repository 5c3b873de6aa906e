"""mypy reads this file. An `ignore` that it does not need is an error, so each marks a catch."""

import jax

import pmap_compat
from pmap_compat import PmapFunction, pmap


@pmap(axis_name="i")
def scale(x: jax.Array, *, factor: jax.Array) -> jax.Array:
    return x * factor


class Model:
    @pmap(in_axes=(None, 0), static_broadcasted_argnums=0)
    def apply(self, x: jax.Array) -> jax.Array:
        return x


def use(x: jax.Array) -> jax.Array:
    scale(x, factr=x)  # type: ignore[call-arg]
    scale("text", factor=x)  # type: ignore[arg-type]
    pmap(jax.numpy.sin, in_axis=0)  # type: ignore[call-overload]
    pmap_compat.unreplicat(x)  # type: ignore[attr-defined]
    pmap_compat.sharding.FIRST_DIMS  # type: ignore[attr-defined]  # noqa: B018
    mapped: PmapFunction[[jax.Array], jax.Array] = pmap(Model().apply)
    return mapped(scale(x, factor=x))
