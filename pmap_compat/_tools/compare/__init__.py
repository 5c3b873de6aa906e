"""Record what pmap calls take and return, and compare one run with another.

A run is watched from inside (`plan`, `tap`, `recorder`, `capture`) and leaves its calls in a
`journal`. The launcher then stores them (`folder`, `container`, `codec`) or holds them against a
stored run (`comparison`, `values`, `render`, `advice`). Nothing is imported here: a watched program
may still have to configure NumPy and JAX.
"""
