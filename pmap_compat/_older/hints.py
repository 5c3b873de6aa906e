"""The closing sentence for a program that died on something in the table."""

from __future__ import annotations

import importlib.metadata
import re
import traceback
from collections.abc import Iterator
from itertools import pairwise
from pathlib import PurePath
from types import ModuleType

from pmap_compat._older.entry import Kind
from pmap_compat._older.primitives import NEW_PARAMETERS
from pmap_compat._older.table import UNSERVED_USES, entries

_PARAMETERS = "jax.extend.core.Primitive takes parameters that cannot be hashed"
# Behaviours that end in an error, by a pattern for its message and the line that it came from.
_SYMPTOMS = {
    r"^(\w+) requires ndarray or scalar arguments, got <class '(?:list|tuple)'>": (
        r"jax.numpy.\1 takes lists"
    ),
    r"^0\n.*cost_analysis": "jax.stages.Compiled.cost_analysis gives a list",
    r"\n.*\bLayout\((?:dll|None)": "jax.experimental.layout.Layout pairs a layout with a sharding",
    r"^no unmapping handler for": "jax.core.unmapped_aval takes an axis name",
    r"^vmap is only supported for the pure_callback": "jax.pure_callback is sequential under vmap",
    r"^Dimension must be 3 for cross": "jax.numpy.cross takes plane vectors",
    r"^Only scalar arrays can be converted to Python scalars": (
        "jax.Array of one element converts to a number"
    ),
    r"Device' object is not callable": "jax.Array.device is a method",
    r"'sharding' of 'ShapeDtypeStruct' object has no setter": (
        "jax.ShapeDtypeStruct loads from its old pickles"
    ),
    r"^Expected None, got|prefix pytree .* has a subtree of type\s+<class 'NoneType'>": (
        "jax.tree_util.tree_map takes None as a prefix"
    ),
    r"parameters to jaxpr equations must have __hash__|weak reference to 'Flatten'": _PARAMETERS,
    r"^Triggering __jax_array__": "jax.jit takes objects with __jax_array__",
    r"^Passing an array as a dtype": "jax.numpy.zeros takes an array as a dtype",
    r"^Cannot reassign attributes .* ShapeDtypeStruct": "jax.ShapeDtypeStruct is mutable",
    r"^unhashable type: '\w*Tracer'": "jax.core.Tracer is hashable",
}


def hint(error: BaseException) -> str | None:
    """The option that restores what `error` missed, or the package to upgrade; None if unknown."""
    for cause in _chain(error):
        frames = traceback.extract_tb(cause.__traceback__)
        frame = next((f for f in reversed(frames) if not _is_plumbing(f.filename)), None)
        text = f"{cause}\n{frame.line if frame else ''}"
        entry = next(filter(None, map(entries().get, _suspects(cause, text))), None)
        if entry is not None and entry.level:
            return entry.explanation
        problem = entry.explanation if entry else _unserved(cause, text)
        if problem is not None:
            package = frame and _distribution(frame.filename)
            return f"{problem} Upgrade {package}, which relies on it." if package else problem
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _suspects(error: BaseException, text: str) -> Iterator[str]:
    """The names that the table may have for what went missing."""
    if found := re.search(r"Unrecognized config option: (\w+)|command line flag '(\w+)'", text):
        yield found[1] or found[2]
    if found := re.match(
        r"(?:cannot import name|Can't get attribute) '(\w+)' \D*?'([\w.]+)'", text
    ):
        yield f"{found[2]}.{found[1]}"
    if isinstance(error, ModuleNotFoundError):
        yield "jax.config.config" if error.name == "jax.config" else str(error.name)
    if isinstance(error, AttributeError):
        yield from _attributes(getattr(error, "obj", None), getattr(error, "name", None))
    if isinstance(error, TypeError):
        yield from _keywords(text)
        frames = traceback.extract_tb(error.__traceback__)
        if text.startswith("unhashable") and any("LoweringCacheKey" in str(f.line) for f in frames):
            yield _PARAMETERS
    for pattern, name in _SYMPTOMS.items():
        if found := re.search(pattern, text):
            yield found.expand(name)


def _attributes(owner: object, name: str | None) -> Iterator[str]:
    if isinstance(owner, ModuleType):
        yield f"{owner.__name__}.{name}"
        return
    for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
        if cls.__module__.partition(".")[0] in ("jax", "jaxlib"):
            if cls.__name__ == "Config":
                yield from (str(name), f"jax.config.{name}")
            yield from _ending(Kind.ATTRIBUTE, f".{cls.__name__.removesuffix('Impl')}.{name}")


def _keywords(text: str) -> Iterator[str]:
    if not (call := re.match(r"(\w+)(?:\.__\w+__)?\(\) (?:got|takes)", text)):
        return
    keyword = re.search(r"keyword arguments?:? '(\w+)", text)
    line = text.rpartition("\n")[2]
    # The name in the message may be that of a class which has absorbed the one that was called.
    for called in (call[1], *re.findall(rf"(\w+{call[1]})\(", line)):
        # The program's own functions, and NumPy's, may share a name with one of JAX's.
        is_foreign = re.search(rf"(?<![.\w])(np|numpy|torch|tf)\.{called}\(", line)
        if not is_foreign and (keyword or re.search(r"\b(jax|jnp|lax)\.", line)):
            yield from _ending(Kind.KEYWORD, f".{called}({keyword[1] + '=' if keyword else '*'})")


def _ending(kind: Kind, suffix: str) -> list[str]:
    """Entries that end so, with those that can be restored first."""
    found = [e for e in entries().values() if e.kind is kind and e.name.endswith(suffix)]
    return [entry.name for entry in sorted(found, key=lambda entry: not entry.level)]


def _unserved(error: BaseException, text: str) -> str | None:
    for method, reason in UNSERVED_USES.items():
        if isinstance(error, ValueError) and "to unpack" in text and method in text:
            return f"No option can serve this code, because {reason}."
    new = "|".join(parameter for _, parameter, _ in NEW_PARAMETERS)
    if re.search(rf"keyword argument '({new})'\n.*(\.bind\(|\*\*(eqn\w*\.|bind_)?params\b)", text):
        return "No option can serve this code, because JAX's primitives have new parameters."
    return None


def _is_plumbing(file: str) -> bool:
    return file.startswith("<frozen") or bool({"jax", "jaxlib", "pmap_compat"} & _top_folder(file))


def _top_folder(file: str) -> set[str]:
    """The installed package that holds a file, if any; also this package in a checkout."""
    parts = PurePath(file).parts
    installed = [b for a, b in pairwise(parts) if a in ("site-packages", "dist-packages")]
    return {*installed[-1:]} or {*parts[-4:-1]} & {"pmap_compat"}


def _distribution(file: str) -> str | None:
    for folder in _top_folder(file):
        name = folder.removesuffix(".py")
        return importlib.metadata.packages_distributions().get(name, [name])[0]
    return None
