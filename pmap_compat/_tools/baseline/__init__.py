"""Record what pmap calls take and return, and compare one run with another.

A run is watched from inside (`tap`, `recorder`, `capture`) and leaves its calls in a `spool`. The
launcher then stores them (`folder`, `container`, `codec`) or holds them against a stored run
(`comparison`, `values`, `render`). Nothing is imported here: a watched program may still have to
configure NumPy and JAX.
"""
