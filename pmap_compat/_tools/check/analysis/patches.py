"""Which attributes of jax a file replaces, as tests do."""

from __future__ import annotations

import ast
import re

from pmap_compat._tools.source.names import Names
from pmap_compat._tools.source.tree import Tree, literal

_PATCHERS = frozenset({"patch", "object", "setattr"})


def patched(tree: Tree, names: Names) -> set[str]:
    found = set()
    for node in tree.all(ast.Attribute):
        if type(node.ctx) is not ast.Load and names.dotted(node.value) == "jax":
            found.add(node.attr)
        elif node.attr.startswith("fake_pmap"):
            found.add("pmap")
    if any(alias.name.startswith("fake_pmap") for alias in tree.all(ast.alias)):
        found.add("pmap")
    for call in tree.all(ast.Call):
        called = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        if called in _PATCHERS and call.args:
            if len(call.args) > 1 and names.dotted(call.args[0]) == "jax":
                found.add(literal(call.args[1], str))
            elif target := re.search(r"\bjax\.(\w+)$", literal(call.args[0], str) or ""):
                found.add(target[1])
    return found
