"""A map under `jit`, `grad`, `vmap`, `checkify` and `disable_jit`."""
