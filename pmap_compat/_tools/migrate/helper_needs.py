"""Where a program's helper file goes, and which of its optional lines the program needs."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from pathlib import PurePosixPath

from pmap_compat._tools.migrate import helper
from pmap_compat._tools.migrate.facts import TRACED, Facts
from pmap_compat._tools.migrate.plain_jit import PMAPS
from pmap_compat._tools.migrate.project_files import LIBRARIES, File, Project, import_root

_FEATURES = {"in_axes": "own_axes", "out_axes": "own_axes", **{x: x for x in helper.OPTIONS}}


def helper_place(project: Project, loaded: dict[str, str]) -> tuple[PurePosixPath, str]:
    """In the package, if just one has code that uses JAX; or else beside the script."""
    packages = {
        import_root(name, module) / module.partition(".")[0]
        for name, module in loaded.items()
        if ("." in module or name.endswith("/__init__.py"))
        and "jax" in project.files[name].text.code
    }
    packages = {folder for folder in packages if (project.root / folder).is_dir()}
    package = min(packages).name if len(packages) == 1 else ""
    folder = min(packages) if package else import_root(*next(iter(loaded.items())))
    texts = [file.text.code for file in project.files.values()]
    for word in (f"{helper.MODULE}{n if n > 1 else ''}" for n in itertools.count(1)):
        is_bound = any(word in file.scopes.binders for file in project.files.values())
        is_taken = any((project.root / folder / x).exists() for x in (word, f"{word}.py"))
        if not (is_bound or is_taken or any(f"from {word} " in text for text in texts)):
            break
    return folder / f"{word}.py", f"{package}.{word}" if package else word


def helper_features(project: Project, facts: Facts) -> Iterator[str]:
    if _may_need_vmap(project, facts):
        yield "vmap"
    for file in project.files.values():
        yield from (_FEATURES[word] for word in _possible_keywords(file) if word in _FEATURES)
        lowered = (node.value for node in file.tree.all(ast.Attribute) if node.attr == "lower")
        if any(token[0] == "map" for node in lowered for token in facts.tokens(node)):
            yield "lower"


def _may_need_vmap(project: Project, facts: Facts) -> bool:
    """For more rows than devices, or inside another map. A map that never ran may be either."""
    pmaps = [x.node for file in project.files.values() for x in file.names.references(PMAPS)]
    rows = [signature.rows for mapped in facts.maps for signature, _ in mapped.traces]
    return (
        any(node not in facts.ran and not isinstance(node, ast.alias) for node in pmaps)
        or max(rows, default=0) > facts.devices
        or any(mapped.limit not in (None, TRACED) for mapped in facts.maps)
    )


def _possible_keywords(file: File) -> Iterator[str]:
    """A keyword may reach the helper through a `partial`, a wrapper or a dict."""
    for keyword in file.tree.all(ast.keyword):
        callee = file.names.callee(file.tree.parents[keyword]) or ""
        if keyword.arg and ("pmap" in callee or not callee.startswith(LIBRARIES)):
            yield keyword.arg
    yield from (node.value for node in file.tree.all(ast.Constant) if isinstance(node.value, str))
