"""`migrate`: take a program off pmap, and prove the result. Importing this imports no jax.

In the program's processes, `watcher` and `call_observer` note what happens, and `traced_call` and
`whole_batch` read each map's trace. The launcher starts those `runs` and reads their `facts`.
`classes` decides which values lose their axis, from `idioms`, `value_uses` and `unseen`. `rewrite`
edits the source, `proof` compares the runs, and `migration` joins these steps. `summary` and
`plans` report the outcome, and `one_call` does the same for a single call.
"""
