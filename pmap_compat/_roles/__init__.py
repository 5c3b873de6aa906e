"""Between pmap's layout and that of `jit` and `shard_map`, by the role of each value."""
