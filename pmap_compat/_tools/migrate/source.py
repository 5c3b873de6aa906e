"""Writing the moved function as Python."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from pmap_compat._roles.trees import BATCH, REPLICATED, ROWS
from pmap_compat._tools.migrate.explain.survey import Survey
from pmap_compat._tools.migrate.expressions import Expressions
from pmap_compat._tools.migrate.identifiers import Names, callee_note, devices_text, tuple_text
from pmap_compat._tools.migrate.rewrite import without_collectives
from pmap_compat._tools.migrate.roles import Roles
from pmap_compat._tools.migrate.values import Signature, Value, literal

GLOBALS = "mesh", "replicated", "by_batch", "P"
RESERVED = {*GLOBALS, "jax", "np", "functools", "dataclasses", "Mesh", "NamedSharding"}
RESERVED |= {"result", "per_device", "whole_batch", "type"}

_WIDTH, _MOST_LINES = 100, 25


class Source(NamedTuple):
    text: str
    defines: str
    is_rewrite: bool = False  # It replaces the function's own definition, and does not call it.


class Writer:
    def __init__(self, survey: Survey, names: Names, signature: Signature, roles: Roles) -> None:
        self._survey, self._names, self._signature, self._roles = survey, names, signature, roles
        self.expressions = Expressions(signature, roles.forms, names.axes)
        self._parameters = ", ".join(names.arguments)
        passed = (f"{x}={x}" if x in signature.keywords else x for x in names.arguments)
        self._call = f"{names.callee}({', '.join(passed)})"

    def for_jit(self) -> Iterator[Source]:
        """The best-reading source first. The last holds wherever the collectives are."""
        name, axis = f"{self._names.stem}_jit", literal(self._names.axes[0])
        setup = [
            f"mesh = Mesh({self._devices()}, ({axis},))",
            f"replicated, by_batch = NamedSharding(mesh, P()), NamedSharding(mesh, P({axis}))",
        ]
        options = [f"out_shardings={self._sharding(self._signature.result)}"]
        if not self._signature.keywords:  # jit takes no keyword arguments along with these
            shardings = tuple_text(map(self._sharding, self._signature.dynamic))
            options.insert(0, f"in_shardings={shardings}")
        decorator = self._jit(options)
        survey = self._survey
        if survey.uses_axes and self._names.callee != "fun":
            rewritten = without_collectives(survey.body.fun, survey.collectives)
            text = _module(setup, [*decorator, *rewritten])
            if rewritten and text.count("\n") <= _MOST_LINES:
                yield Source(text, self._names.stem, is_rewrite=True)
        body = [f"    return {self._call}"]
        if survey.uses_axes:
            body = [
                "    # Over an axis of size 1, collectives do nothing. Delete them, then the vmap.",
            ]
            mapped = f"lambda: {self._call}"
            for axis in reversed(self._names.axes):
                options = [mapped, "out_axes=None", f"axis_name={literal(axis)}", "axis_size=1"]
                body += _call_lines("    whole_batch = jax.vmap", options)
                mapped = "whole_batch"
            body.append("    return whole_batch()")
        definition = [*decorator, f"def {name}({self._parameters}):", *body]
        yield Source(_module([*callee_note(self._names, self._survey), *setup], definition), name)

    def for_shard_map(self) -> Source:
        name, dynamic, write = (
            f"{self._names.stem}_sharded",
            self._signature.dynamic,
            self.expressions,
        )
        variables: dict[str, str] = {}
        specs = []
        for value in dynamic:
            if write.form(value) is None:
                variable = self._unused(f"{value.path}_specs")
                specs.append(f"    {variable} = {write.spec(value, variables)}")
                variables[value.path] = variable
        options = [
            "mesh=mesh",
            f"in_specs={tuple_text(write.spec(value, variables) for value in dynamic)}",
            f"out_specs={write.spec(self._signature.result, variables)}",
            "check_vma=False",
        ]
        passed = ", ".join(value.path for value in dynamic)
        squeezed = [(value.path, write.indexed(value, "0")) for value in dynamic]
        definition = [
            *self._jit([]),
            f"def {name}({self._parameters}):",
            *specs,
            "    # check_vma=False keeps pmap's gradients; with True they arrive already summed.",
            *_call_lines("    @jax.shard_map", options),
            f"    def per_device({passed}):",
            *(f"        {target} = {text}" for target, text in squeezed if text != target),
            *(f"        {line}" for line in self._returning()),
            "",
            f"    return per_device({passed})",
        ]
        devices, inner = self._devices(), self._survey.sizes[1:]
        if inner:
            devices = f"np.reshape({devices}, {(-1, *inner)})"
        mesh = f"mesh = Mesh({devices}, {tuple_text(map(literal, self._names.axes))})"
        return Source(_module([*callee_note(self._names, self._survey), mesh], definition), name)

    def adapter(self, source: Source, target: str) -> str | None:
        """The `as_pmap` call for the source, if that covers the axes that the pmap mapped."""
        survey, signature, forms = self._survey, self._signature, self._roles.forms
        leaves, leading = [*survey.inputs, *survey.outputs], (*range(len(survey.levels)),)
        unmapped = {i for i, leaf in enumerate(leaves) if {*leaf.placement} == {None}}
        if any(forms[i].role == ROWS for i in unmapped) or (len(leading) > 1 and target == "jit"):
            return None
        if any(leaf.placement != leading for i, leaf in enumerate(leaves) if i not in unmapped):
            return None

        def tree(value: Value) -> str:
            return self.expressions.role_tree(
                value, lambda i: None if i in unmapped else forms[i].role
            )

        texts = [
            '"static"' if i in signature.statics else tree(value)
            for i, value in enumerate(signature.arguments)
        ]
        count = len(texts) - len(signature.keywords)
        options = [f"in_roles={tuple_text(texts[:count])}", f"out_roles={tree(signature.result)}"]
        if signature.keywords:
            items = (f"{literal(x)}: {text}" for x, text in zip(signature.keywords, texts[count:]))
            options.append(f"keyword_roles={{{', '.join(items)}}}")
        if len(leading) > 1 or self._devices() != "jax.devices()" or jax.process_count() > 1:
            options.append("mesh=mesh")
        return f"pmap_compat.as_pmap({', '.join([source.defines, *options])})"

    def _returning(self) -> list[str]:
        result, write = self._signature.result, self.expressions
        if write.indexed(result, "None") == result.path:
            return [f"return {self._call}"]
        if result.kind is not tuple or len(result.children) < 2 or write.form(result):
            return [f"result = {self._call}", f"return {write.indexed(result, 'None')}"]
        state = {
            link.result.path: link.argument.path for link in self._roles.links if link.is_fed_back
        }
        parts = []
        for i, part in enumerate(result.children):
            name = state.get(part.path, "")
            parts.append(part.renamed(name if name.isidentifier() else self._unused(f"out{i}")))
        return [
            f"{', '.join(part.path for part in parts)} = {self._call}",
            f"return {', '.join(write.indexed(part, 'None') for part in parts)}",
        ]

    def _sharding(self, value: Value) -> str:
        if (form := self.expressions.form(value)) is not None:
            return {REPLICATED: "replicated", BATCH: "by_batch"}[form.role]
        if value.kind is tuple:
            return tuple_text(map(self._sharding, value.children))
        return (
            "None"  # An argument keeps the sharding that it has, and the compiler picks a result's.
        )

    def _jit(self, options: list[str]) -> list[str]:
        numbers = {
            "static_argnums": self._signature.statics,
            "donate_argnums": self._survey.donated,
        }
        options += [
            f"{name}={n[0] if len(n) == 1 else tuple(n)}" for name, n in numbers.items() if n
        ]
        return _call_lines("@functools.partial", ["jax.jit", *options]) if options else ["@jax.jit"]

    def _devices(self) -> str:
        devices = list(self._survey.devices)
        if devices == jax.devices():
            return "jax.devices()"
        return "jax.local_devices()" if devices == jax.local_devices() else devices_text(devices)

    def _unused(self, name: str) -> str:
        while name in (*self._names.arguments, self._names.callee):
            name += "_"
        return name


def _call_lines(head: str, arguments: Sequence[str]) -> list[str]:
    indent, joined = head[: len(head) - len(head.lstrip())], ", ".join(arguments)
    if len(line := f"{head}({joined})") <= _WIDTH:
        return [line]
    lines = [f"{indent}    {arguments[0]},"]
    for argument in arguments[1:]:
        if len(lines[-1]) + len(argument) + 2 <= _WIDTH:
            lines[-1] += f" {argument},"
        else:
            lines.append(f"{indent}    {argument},")
    return [f"{head}(", *lines, f"{indent})"]


def _module(setup: Sequence[str], definition: Sequence[str]) -> str:
    code = "\n".join([*setup, "", "", *definition, ""])
    imports = [f"import {x}" for x in ("dataclasses", "functools") if re.search(rf"\b{x}\.", code)]
    imports += ["import jax", *["import numpy as np"] * ("Mesh(np." in code)]
    classes = "Mesh, NamedSharding" if "NamedSharding(" in code else "Mesh"
    return "\n".join(
        [*imports, f"from jax.sharding import {classes}, PartitionSpec as P", "", code]
    )
