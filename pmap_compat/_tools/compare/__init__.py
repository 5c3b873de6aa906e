"""Record what pmap calls take and return, and compare one run with another.

In the program: `recorder` counts the calls, and hands those that `selection` picks to `writer`. For
that one, `capture` copies their values (`packing` summarizes the large ones that `abridging`
names), and `rerun` calls a function again on other inputs, as `noise` needs.

In the launcher: a `task` collects the calls, to be stored (`folder`, `file_format`) or held against
a baseline. After `alignment`, `comparison` pairs the calls, `nodes` their values, and `comparator`
decides. `drift` says which differences rounding explains, `diagnosis` what the others suggest, and
`verdict` prints it.

Nothing is imported here: a watched program may still have to configure NumPy and JAX.
"""
