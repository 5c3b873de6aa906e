"""The one file of plain JAX that a migrated program gains, cut down to what that program uses."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from pathlib import Path

JIT, SHARD_MAP = "jit", "shard_map"  # the targets, each with its own helper
MODULE = "spmd"

_FEATURE = re.compile(r"  #: (\w+)$")


def helper_source(target: str, wanted: Collection[str]) -> str:
    """`wanted` names functions, and the features whose lines end in `#: feature`."""
    lines = (Path(__file__).with_name("helpers") / f"{target}.py.txt").read_text().splitlines()
    marks = map(_FEATURE.search, lines)
    kept = [_FEATURE.sub("", x) for x, mark in zip(lines, marks) if not mark or mark[1] in wanted]
    header, *functions = "\n".join(kept).split("\n\n\n")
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
