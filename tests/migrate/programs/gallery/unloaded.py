import jax


def totals():
    ones = jax.device_put_replicated(1.0, jax.local_devices())
    return jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(ones)
