"""PM011: a name that JAX has moved."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from pmap_compat._renames import RENAMES
from pmap_compat._tools.lint.analysis.module import Module
from pmap_compat._tools.lint.findings import Match, Remedy, Removal, Respell, Rule

PAGE = """\
Programs of pmap's age often stop at a plain rename before they reach their first pmap. These names
still exist, unchanged, somewhere else:

    - jax.tree_map(f, tree)
    + jax.tree_util.tree_map(f, tree)

`pmap-compat run --aliases` restores the old names for code that you cannot edit.

Fix: safe for jax.tree_map and its family, whose new names work on every supported JAX. None for the
others, since an older JAX may not have the new name yet.
"""


def find(module: Module) -> Iterator[Match]:
    for node, name, imported_by in module.unguarded(RENAMES):
        moved_to, fix = RENAMES[name], None
        if isinstance(node, ast.Attribute) and moved_to.startswith("jax.tree_util."):
            fix = Respell(node, moved_to.removeprefix("jax."))
        yield Match(
            node,
            f"{name} is gone from the newest JAX",
            f"use {moved_to}",
            fix,
            safe=True,
            removal=Removal(name, Remedy.ALIASES),
            imported_by=imported_by,
        )


RULE = Rule("PM011", "moved-name", "a name that JAX has moved", PAGE, find)
