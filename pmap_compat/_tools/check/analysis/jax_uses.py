"""Every name, option and keyword of JAX that one file needs."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from pmap_compat import _older
from pmap_compat._tools.check.analysis.origins import PARTIAL
from pmap_compat._tools.source.names import Names, is_jax
from pmap_compat._tools.source.scopes import Scopes, bound_name
from pmap_compat._tools.source.syntax import Tree, argument, literal

CONFIGS = ("jax.config", "jax.config.config", "jax._src.config", "jax._src.config.config")
_TAKE_AN_OPTION = [f"{config}.{way}" for config in CONFIGS for way in ("update", "read", "_read")]
_OPTION = re.compile(r"jax\.config\.(?:config\.)?(jax_\w+)")
# The type of a value is unknown, so only attributes with a name of their own can be recognised.
_OF_ARRAYS_ALONE = ("device_buffer", "device_buffers")


class JaxUse(NamedTuple):
    node: ast.AST
    name: str  # as in the table: `jax.util.safe_map`, `jax_enable_x64`, `jax.numpy.clip(a_min=)`


def uses(tree: Tree, scopes: Scopes, names: Names) -> Iterator[JaxUse]:
    """Of a dotted name, the whole and not its parts."""
    aliases = [alias for alias in tree.all(ast.alias) if names.spelled(alias)]
    words = scopes.loads if names.starred else {bound_name(alias) for alias in aliases}
    bare = [use for word in words for use in scopes.loads.get(word, ())]
    uses_jax = bool(aliases)
    for node in (*aliases, *bare, *tree.all(ast.Attribute), *tree.all(ast.Call)):
        parent = tree.parents[node]
        if isinstance(parent, ast.Attribute) and type(parent.ctx) is ast.Load:
            continue
        if name := names.spelled(node):
            option, uses_jax = _OPTION.match(name), True
            yield JaxUse(node, option[1] if option else name)
    if not uses_jax:
        return
    for attribute in tree.all(ast.Attribute):
        is_read = attribute.attr in _OF_ARRAYS_ALONE and type(attribute.ctx) is ast.Load
        if is_read and getattr(attribute.value, "id", None) != "self":
            yield JaxUse(attribute, f"jax.Array.{attribute.attr}")
    for call in tree.all(ast.Call):
        function = names.callee(call) if call.keywords else None
        if function in PARTIAL:
            function = names.dotted(argument(call, 0, None))
        if is_jax(function):
            yield from (
                JaxUse(word, f"{function}({word.arg}=)") for word in call.keywords if word.arg
            )
    for call in names.calls([*_TAKE_AN_OPTION, "importlib.import_module"]):
        text = literal(first := argument(call, 0, "name"), str) or ""
        if first and (text.startswith("jax_") if is_jax(names.callee(call)) else is_jax(text)):
            yield JaxUse(first, text)


def entry_for(name: str) -> _older.Entry | None:
    """What the table says of a use's name. A function's entry is not one for its keywords."""
    return _older.entries().get(name) if name.endswith("=)") else _older.lookup(name)
