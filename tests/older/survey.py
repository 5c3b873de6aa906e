"""List the public surface of the installed JAX as JSON: `python -m tests.older.survey OUTPUT`.

This runs on every JAX release of the census, so it imports nothing from the package.
"""

import ast
import contextlib
import enum
import importlib
import inspect
import json
import sys
import types
import warnings
from pathlib import Path

import jax

from tests.older import behaviours

# Kernel languages, converters and JAX's own tools, on which no pmap program is built.
OUT_OF_SCOPE = (
    *(
        "jax.experimental.pallas",
        "jax.pallas",
        "jax.experimental.mosaic",
        "jax.experimental.jax2tf",
    ),
    *("jax.experimental.array_serialization", "jax.experimental.source_mapper", "jax.extend.mlir"),
    *("jax.experimental.sparse.test_util", "jax.tools", "jax.collect_profile", "jax.version"),
)
JAXLIB = ("jaxlib.xla_client", "jaxlib.xla_extension")
# Private modules and names that pickles hold, or that released libraries import.
PRIVATE_MODULES = ("jax._src.prng", "jaxlib.xla_extension.pytree", "jaxlib.xla_extension.pmap_lib")
PRIVATE_NAMES = (
    *("jax._src.partition_spec.unpickle_pspec", "jax._src.core.MutableArray"),
    *("jax._src.core.mutable_array", "jax._src.core.get_aval", "jax._src.core.ClosedJaxpr"),
    *("jax._src.core.raise_to_shaped", "jax._src.pjit.pjit_p", "jax._src.literals.LiteralArray"),
    *("jax._src.dispatch.backend_compile", "jax._src.interpreters.pxla.xla_pmap_p"),
)


def is_public(dotted):
    return not any(part.startswith("_") or part.endswith("_test") for part in dotted.split("."))


def module_names():
    root = Path(jax.__file__).parent
    for path in sorted(root.rglob("*.py")):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        name = name.removesuffix(".__init__")
        if is_public(name) and not name.startswith(OUT_OF_SCOPE):
            yield name
    yield from JAXLIB


def imported_for_own_use(module):
    """Names that a module imports without the `as` by which JAX marks an export."""
    if not str(getattr(module, "__file__", "")).endswith(".py"):
        return set()
    tree = ast.parse(Path(module.__file__).read_text(encoding="utf-8"))
    imports = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    aliases = [alias for node in imports for alias in node.names]
    if not any(isinstance(node, (ast.FunctionDef, ast.ClassDef)) for node in tree.body):
        aliases = [
            alias for alias in aliases if alias.name.partition(".")[0] in ("jax", "annotations")
        ]
    return {(a.asname or a.name).partition(".")[0] for a in aliases if a.asname != a.name}


def signature(function):
    """The parameters that can be passed by position, in order, and those that can be named."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    found = {"positions": [], "keywords": []}
    for p in parameters:
        if p.kind <= p.VAR_POSITIONAL:
            found["positions"].append(marks.get(p.kind, p.name))
        # JAX keeps a removed keyword for a while, only to refuse it. The tests try each one.
        if p.kind not in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) and is_public(p.name):
            found["keywords"].append(marks.get(p.kind, p.name))
    return found


def describe(value):
    found = signature(value) if callable(value) and not isinstance(value, enum.EnumMeta) else {}
    if isinstance(value, type) and getattr(value, "__module__", "").startswith("jax"):
        found["attributes"] = sorted(filter(is_public, dir(value)))
    return found


def attributes_of(instance):
    def works(name):
        with contextlib.suppress(Exception):
            getattr(instance, name)
            return True

    return {"attributes": [name for name in dir(instance) if is_public(name) and works(name)]}


def survey():
    preloaded = [name for name in sys.modules if name.startswith("jax.") and is_public(name)]
    config, modules, names = jax.config, {}, {}
    for name in [*module_names(), *PRIVATE_MODULES]:
        with contextlib.suppress(Exception):  # It needs another package, or says that it is gone.
            modules[name] = importlib.import_module(name)
    jax.config = config  # Importing the module of that name replaced it.
    for name, module in modules.items():
        deprecated = vars(module).get("_deprecations")
        listed = {*dir(module), *(deprecated if type(deprecated) is dict else ())}
        own_use = imported_for_own_use(module)
        for attribute in () if name in PRIVATE_MODULES else filter(is_public, sorted(listed)):
            with contextlib.suppress(AttributeError, ImportError):
                value = getattr(module, attribute)
                is_foreign = isinstance(value, types.ModuleType) and "jax" not in value.__name__
                exported = attribute not in own_use and not is_foreign
                names[f"{name}.{attribute}"] = {"exported": exported, **describe(value)}
    for name in PRIVATE_NAMES:
        module, _, attribute = name.rpartition(".")
        with contextlib.suppress(AttributeError, ImportError):
            getattr(importlib.import_module(module), attribute)
            names[name] = {"exported": True}
    # These classes are abstract or get their attributes late, so an instance is asked.
    device = jax.devices()[0]
    instances = {
        "jax.Array": jax.numpy.zeros((1, 1)),
        "jax.Device": device,
        "jax.sharding.Mesh": jax.sharding.Mesh([device], ("x",)),
        "jax.config": jax.config,
    }
    for name, instance in instances.items():
        names[name] |= attributes_of(instance)
    options = sorted(jax.config.values)
    names["jax.config"]["attributes"] = sorted({*names["jax.config"]["attributes"]} - {*options})
    for method in names["jax.Array"]["attributes"]:
        if callable(bound := getattr(instances["jax.Array"], method)):
            names[f"jax.Array.{method}"] = {"exported": False, "method": True, **signature(bound)}
    return {
        "modules": sorted(modules),
        "preloaded": preloaded,
        "names": names,
        "options": options,
        "behaviours": list(filter(behaviours.holds, behaviours.PROBES)),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    Path(sys.argv[1]).write_text(json.dumps(survey()))
