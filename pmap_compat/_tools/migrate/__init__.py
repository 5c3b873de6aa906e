"""`migrate`: from a pmapped function and its real calls to verified `jit` or `shard_map` source.

`samples` reads a call, `roles` gives each value its role with the help of `proofs`, `source`
writes the code, and `verify` runs it. `planner` joins these. Importing this imports no jax.
"""

from __future__ import annotations

from typing import Any

from pmap_compat._tools.migrate.plan import MigrationPlan


def plan_migration(f: Any, /, *args: Any, **kwargs: Any) -> MigrationPlan:
    """Plan the move of one pmapped function to `jax.jit` or `jax.shard_map`, from one real call.

    It runs `f` once on copies of the arguments, so nothing is donated, and then runs the new source
    on the same values. With several processes, all of them must call it.

    Args:
      f: A pmapped function or method, or `jax.jit` of one.
      *args: Real arguments of `f`. A batch whose rows are all equal would pass for replicated.
      **kwargs: The same for its keyword arguments.

    Returns:
      The plan. Print it, or read its `target`, `roles`, `source` and `verified`.

    Raises:
      TypeError: `f` is not pmapped. Whatever the call of `f` raises is passed on.

    >>> import jax, numpy as np, pmap_compat
    >>> def step(w, x):
    ...     return w - jax.lax.pmean(x.mean(0), "batch")
    >>> x = np.arange(48.0).reshape(8, 2, 3)
    >>> plan = pmap_compat.plan_migration(pmap_compat.pmap(step, "batch"), np.ones((8, 3)), x)
    >>> plan.target, plan.verified, plan.roles
    ('jit', True, {'w': 'replicated', 'x': 'batch', 'result': 'replicated'})
    """
    from pmap_compat._tools.migrate.explain import resolve
    from pmap_compat._tools.migrate.planner import plan_one_call

    return plan_one_call(*resolve(f, args, "plan_migration"), kwargs)
