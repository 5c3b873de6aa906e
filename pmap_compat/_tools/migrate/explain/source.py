"""Writing an outline as Python."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

from pmap_compat._tools.migrate.explain.outline import Outline, Value
from pmap_compat._tools.migrate.explain.survey import Placement
from pmap_compat._tools.migrate.identifiers import callee_note, devices_text, spec_text, tuple_text

_PER_LEAF = '''
def per_leaf(tree, values):
    """A tree like `tree`, with `values` as its leaves."""
    return jax.tree.structure(tree).unflatten(values)
'''


def write(outline: Outline) -> str:
    functions = "\n\n\n".join("\n".join(part(outline)) for part in (_jitted, _wrapper))
    imports = ["import functools", ""] if _jit_options(outline) else []
    imports += ["import jax", "import jax.numpy as jnp", "import numpy as np"]
    if outline.survey.spans_processes:
        imports.append("from jax.experimental import multihost_utils")
    imports.append("from jax.sharding import Mesh, NamedSharding, PartitionSpec as P")
    parts = [
        "\n".join([*imports, "", *callee_note(outline.names, outline.survey), *_mesh(outline)])
    ]
    if any(map(_is_mixed, outline.arguments + outline.results)):
        parts.append(_PER_LEAF.strip())
    return "\n\n\n".join([*parts, functions]) + "\n"


def _mesh(outline: Outline) -> list[str]:
    devices, sizes = devices_text(outline.survey.devices), outline.survey.sizes
    shape = f".reshape{sizes}" if len(sizes) > 1 else ""
    axes = tuple_text(map(json.dumps, outline.names.axes))
    return [f"mesh = Mesh(np.array({devices}){shape}, {axes})"]


def _jit_options(outline: Outline) -> list[str]:
    static = tuple(i for i, value in enumerate(outline.arguments) if value.is_static)
    options = {"static_argnums": static, "donate_argnums": outline.survey.donated}
    return [f"{name}={numbers}" for name, numbers in options.items() if numbers]


def _jitted(outline: Outline) -> list[str]:
    name, callee, _, axes = outline.names
    options = _jit_options(outline)
    dynamic = [value for value in outline.arguments if not value.is_static]
    call = ", ".join(f"{v.keyword}={v.name}" if v.keyword else v.name for v in outline.arguments)
    squeezed = [(value.name, _adjusted(value, "jnp.squeeze")) for value in dynamic]
    expanded = [_adjusted(value, "jnp.expand_dims") for value in outline.results]
    in_specs = tuple_text(_by_leaf(value, lambda p: spec_text(p, axes)) for value in dynamic)
    lines = [
        f"@functools.partial(jax.jit, {', '.join(options)})" if options else "@jax.jit",
        f"def {name}_jitted({_names(outline.arguments)}):",
        f"    def per_device({_names(dynamic)}):",
        "        # A shard keeps each mapped axis, with size 1, where pmap removed it.",
        *(f"        {target} = {value}" for target, value in squeezed if value != target),
        f"        result = {callee}({call})  # the function itself, without its pmap",
    ]
    elements = "".join(f"            {element},\n" for element in expanded)
    returned = f"(\n{elements}        )" if outline.is_tuple else expanded[0]
    if not any(map(_is_mixed, outline.results)):
        specs = [_by_leaf(value, lambda p: spec_text(p, axes)) for value in outline.results]
        lines += [f"        return {returned}", ""]
        out_specs, finish = tuple_text(specs) if outline.is_tuple else specs[0], "{}"
    else:  # The result's containers exist only once the function has run.
        leaves = [spec_text(leaf, axes) for value in outline.results for leaf in value.leaves]
        lines += [
            "        structure[:] = [jax.tree.structure(result)]",
            f"        return jax.tree.leaves({returned})",
            "",
            "    structure = []",
        ]
        out_specs, finish = f"[{', '.join(leaves)}]", "structure[0].unflatten({})"
    return [
        *lines,
        "    mapped = jax.shard_map(",
        "        per_device,",
        "        mesh=mesh,",
        f"        in_specs={in_specs},",
        f"        out_specs={out_specs},",
        "        check_vma=False,  # keeps pmap's gradients through psum",
        "    )",
        f"    result = mapped({_names(dynamic)})",
        f"    return {finish.format('result')}",
    ]


def _wrapper(outline: Outline) -> list[str]:
    name, axes, names = outline.names.stem, outline.names.axes, _names(outline.arguments)
    lines = [f"def {name}_sharded({names}):"]
    dynamic = [value for value in outline.arguments if value.leaves]
    if not outline.survey.spans_processes:
        lines.append("    # jit does not move committed arrays. This is free for those in place.")
        for value in dynamic:
            shardings = _by_leaf(value, lambda p: f"NamedSharding(mesh, {spec_text(p, axes)})")
            lines.append(f"    {value.name} = jax.device_put({value.name}, {shardings})")
        return [*lines, f"    return {name}_jitted({names})"]

    def convert(function: str, value: Value) -> str:
        specs = _by_leaf(value, lambda p: spec_text(p, axes))
        return f"multihost_utils.{function}({value.name}, mesh, {specs})"

    local = [convert("global_array_to_host_local_array", value) for value in outline.results]
    return [
        *lines,
        "    # Drop these conversions once the program keeps global arrays between steps.",
        *(f"    {v.name} = {convert('host_local_array_to_global_array', v)}" for v in dynamic),
        f"    result = {name}_jitted({names})",
        f"    return {tuple_text(local) if outline.is_tuple else local[0]}",
    ]


def _is_mixed(value: Value) -> bool:
    return len(set(value.leaves)) > 1


def _by_leaf(value: Value, text: Callable[[Placement], str]) -> str:
    """One expression for the whole value if its leaves agree, and otherwise a tree of them."""
    if _is_mixed(value):
        return f"per_leaf({value.name}, [{', '.join(map(text, value.leaves))}])"
    return text(value.leaves[0] if value.leaves else ())


def _adjusted(value: Value, function: str) -> str:
    def axes(placement: Placement) -> str:
        mapped = tuple(sorted(axis for axis in placement if axis is not None))
        return str(mapped[0] if len(mapped) == 1 else mapped)

    if _is_mixed(value):
        return f"jax.tree.map({function}, {value.name}, {_by_leaf(value, axes)})"
    if (along := _by_leaf(value, axes)) == "()":
        return value.name
    if value.is_array:
        return f"{function}({value.name}, {along})"
    return f"jax.tree.map(lambda leaf: {function}(leaf, {along}), {value.name})"


def _names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)
