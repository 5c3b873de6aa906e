"""The fix shared by the rules for names that pmap_compat provides under the same name."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from pmap_compat._tools.lint.analysis.module import Module
from pmap_compat._tools.lint.analysis.names import Reference
from pmap_compat._tools.lint.analysis.tree import literal
from pmap_compat._tools.lint.findings import Fix, ImportOurs, UseOurs

_PATCHERS = frozenset({"patch", "object", "setattr"})


def swaps(
    module: Module, references: Iterable[Reference]
) -> Iterator[tuple[Reference, Fix | None, bool]]:
    """Each reference with its fix, and whether that fix is safe."""
    patched: set[str] | None = None
    for reference in references:
        patched = _patched(module) if patched is None else patched
        node, name = reference.node, reference.name.removeprefix("jax.")
        if name in patched:
            yield reference, None, False  # ours would slip past the patch, or be saved in its place
        elif reference.imported_by:
            yield reference, ImportOurs(reference.imported_by), True
        else:
            assert isinstance(node, ast.expr)
            # A bare name comes from `from jax import *`, unless another star supplies it.
            certain = not isinstance(node, ast.Name) or len(module.names.starred) == 1
            compared = isinstance(module.tree.parents[node], ast.Compare)
            yield reference, UseOurs(node, name), certain and not compared


def _patched(module: Module) -> set[str]:
    """The attributes of jax that this file replaces."""
    patched = {
        node.attr
        for node in module.tree.all(ast.Attribute)
        if type(node.ctx) is not ast.Load and module.names.dotted(node.value) == "jax"
    }
    if not re.search("patch|setattr|fake_pmap", module.text.code):
        return patched
    for call in module.tree.all(ast.Call):
        called = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        if called.startswith("fake_pmap"):
            patched.add("pmap")
        elif called in _PATCHERS and call.args:
            if len(call.args) > 1 and module.names.dotted(call.args[0]) == "jax":
                patched.add(literal(call.args[1], str))
            elif target := re.search(r"\bjax\.(\w+)$", literal(call.args[0], str) or ""):
                patched.add(target[1])
    return patched
