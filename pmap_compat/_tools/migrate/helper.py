"""The one file of plain JAX that a migrated program gains, cut down to what that program uses."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from pathlib import Path

JIT, SHARD_MAP = "jit", "shard_map"  # the targets, each with its own helper
MODULE = "spmd"

# The optional parameters of `sharded`, each with the feature that it needs.
OPTIONS = {
    "static_broadcasted_argnums": ("static", "()"),
    "donate_argnums": ("donated", "()"),
    **{name: (name, "None") for name in ("devices", "backend", "axis_size")},
}
# In a template, a line may end in `#: feature`, and a part of one may be «feature:text». With `!`
# before the feature, it is for programs that do without it.
_OPTIONAL_LINE = re.compile(r"(.*)  #: (!?)(\w+)\n")
_OPTIONAL_PART = re.compile(r"«(!?)(\w+):(.*?)»")


def helper_source(target: str, wanted: Collection[str]) -> str:
    """`wanted` names functions, features, and the keywords that are given to `sharded`."""
    options = [f"{name}={default}" for name, (_, default) in OPTIONS.items() if name in wanted]
    features = {*wanted, *(OPTIONS[name][0] for name in OPTIONS if name in wanted)}

    def chosen(negation: str, feature: str, text: str) -> str:
        return text if (feature in features) != bool(negation) else ""

    text = (Path(__file__).with_name("helpers") / f"{target}.py.txt").read_text(encoding="utf-8")
    text = _OPTIONAL_LINE.sub(lambda m: chosen(m[2], m[3], f"{m[1]}\n"), text)
    text = _OPTIONAL_PART.sub(lambda m: chosen(*m.groups()), text)
    gap = ",\n" + " " * len("def sharded(") if len(options) > 1 else ", "
    text = text.replace("«options»", gap + ", ".join(options) if options else "")
    header, *functions = text.rstrip().split("\n\n\n")
    texts = {text.removeprefix("def ").partition("(")[0]: text for text in functions}
    needed = [name for name in texts if name in wanted]
    for name in needed:
        needed += _names(texts[name]) & texts.keys() - {*needed}
    body = [text for name, text in texts.items() if name in needed]
    used = {"jax"}.union(*map(_names, body))
    imports = [
        x for x in header.split("\n") if not x.startswith(("import ", "from ")) or _binds(x, used)
    ]
    return "\n\n\n".join([re.sub("\n{3,}", "\n\n", "\n".join(imports)), *body]) + "\n"


def _names(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def _binds(statement: str, names: set[str]) -> bool:
    aliases = (node for node in ast.walk(ast.parse(statement)) if isinstance(node, ast.alias))
    return any((alias.asname or alias.name) in names for alias in aliases)
