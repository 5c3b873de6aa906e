"""The source that defines one mapped function anew, as a plan or `explain` shows it."""

from __future__ import annotations

import ast
import keyword
import re
import textwrap
from collections.abc import Collection
from typing import NamedTuple

from pmap_compat._tools.migrate.editor import Editor
from pmap_compat._tools.migrate.helper import JIT, MODULE, SHARD_MAP, helper_source
from pmap_compat._tools.migrate.plain_jit import JIT_KEYWORDS, REDUCTIONS, lines_of
from pmap_compat._tools.migrate.project_files import File
from pmap_compat._tools.source.text import LINE_END, apply_edits


class Definition(NamedTuple):
    source: str
    name: str  # of the function that the source defines


def with_shard_map(function: str, is_plain: bool, levels: list[dict[str, str]]) -> Definition:
    """`levels` has the options of each map of a nest as source, from the outermost on."""
    stem, call, note = _names(function, is_plain)
    for options in reversed(levels):
        call = f"sharded({', '.join([call, *(f'{k}={v}' for k, v in options.items())])})"
    features = {"sharded", *(["vmap"] if len(levels) > 1 else []), *(k for x in levels for k in x)}
    if any(re.search(r"\d|None", x.get(k, "")) for x in levels for k in ("in_axes", "out_axes")):
        features.add("own_axes")
    source = f"{helper_source(SHARD_MAP, features)}\n\n{note}\n{stem}_sharded = {call}\n"
    return Definition(source, f"{stem}_sharded")


def with_jit(
    function: str, is_plain: bool, options: dict[str, str], rewritten: str | None
) -> Definition:
    """`rewritten` is the function's own source without its collectives, if it has any."""
    stem, callee, note = _names(function, is_plain)
    kept = ", ".join(
        f"{JIT_KEYWORDS[k]}={value}" for k, value in options.items() if k in JIT_KEYWORDS
    )
    helper = helper_source(JIT, {"replicate", "shard"})
    if rewritten:
        return Definition(f"{helper}\n\n@jax.jit{kept and f'({kept})'}\n{rewritten}\n", stem)
    line = f"{stem}_jit = jax.jit({callee}{kept and f', {kept}'})"
    return Definition(f"{helper}\n\n{note}\n{line}\n", f"{stem}_jit")


def without_collectives(file: File, line: int, lines: Collection[int]) -> str | None:
    """The definition that starts at `line`; None unless it holds the collectives at `lines`."""
    for function in file.tree.all(ast.FunctionDef):
        if line == min([function.lineno, *(node.lineno for node in function.decorator_list)]):
            break
    else:
        return None
    inside = set(ast.walk(function))
    calls = [x for x in file.names.calls(REDUCTIONS) if x in inside and x.args]
    covered = {number for call in calls for number in lines_of(call)}
    if not lines or not covered.issuperset(lines):
        return None
    editor, text = Editor(file, MODULE), file.text
    for call in calls:
        editor.reduce_to(call, call.args[0])
    edits, start = editor.edits(), text.line_start(text.start(function))
    end = text.line_end(text.end(function))[0]
    code = apply_edits(text.code[:end], edits)[start:]
    return textwrap.dedent(LINE_END.sub("\n", code))


def _names(function: str, is_plain: bool) -> tuple[str, str, str]:
    """The stem of the new name, what the source calls the mapped callable, and a note on that."""
    stem = function.rpartition(".")[2]
    stem = stem if stem.isidentifier() and not keyword.iskeyword(stem) else "fun"
    if is_plain and stem not in ("sharded", "replicate", "shard"):
        note = f"# `{stem}` is the function itself. If pmap decorates it, take that off."
        return stem, stem, note
    note = "# Set `fun` to the whole callable that pmap was given, with any partial or grad."
    return stem, "fun", note
