"""Python expressions over trees whose parts have different roles."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

from pmap_compat._roles.trees import BATCH, REPLICATED, ROWS
from pmap_compat._tools.migrate.identifiers import spec_text, tuple_text
from pmap_compat._tools.migrate.roles import Form
from pmap_compat._tools.migrate.values import Signature, Value, literal

_WHOLE = Form(REPLICATED, ())


class Expressions:
    def __init__(self, signature: Signature, forms: Sequence[Form], axes: Sequence[str]) -> None:
        self._signature, self._forms, self._axes = signature, forms, axes

    def form(self, value: Value) -> Form | None:
        """The one form of all its leaves, if they have one."""
        forms = {self._forms[i] for i in value.leaves} or {_WHOLE}
        return forms.pop() if len(forms) == 1 else None

    def spec(self, value: Value, variables: Mapping[str, str]) -> str:
        """Its `PartitionSpec`s. `variables` hold those of some arguments already."""
        if (form := self.form(value)) is not None:
            if form.role == BATCH:
                names = [*map(literal, self._axes)]
                return f"P({names[0] if len(names) == 1 else tuple_text(names)})"
            return spec_text(form.axes, self._axes)
        twin = self.twin(value)
        if twin is not None and twin.path in variables:
            return variables[twin.path]
        if value.kind in (tuple, list, dict):
            return display(value, [self.spec(child, variables) for child in value.children])
        assert twin is not None
        parts = [child for child in twin.children if self.form(child) != _WHOLE]
        changes = [(child, self.spec(child, variables)) for child in parts]
        return _updated(twin, f"jax.tree.map(lambda _: P(), {twin.path})", changes)

    def indexed(self, value: Value, index: str) -> str:
        """The value with `index`, 0 or None, at the mapped axes of its rows."""
        if (form := self.form(value)) is None:
            changes = [(child, self.indexed(child, index)) for child in value.children]
            if not (changed := [(child, text) for child, text in changes if text != child.path]):
                return value.path
            if value.kind in (tuple, list):
                return display(value, [text for _, text in changes])
            return _updated(value, value.path, changed)
        if form.role != ROWS:
            return value.path
        rank = max(axis for axis in form.axes if axis is not None) + 1
        where = ", ".join(index if axis in form.axes else ":" for axis in range(rank))
        if value.is_leaf:
            return f"{value.path}[{where}]"
        return f"jax.tree.map(lambda x: x[{where}], {value.path})"

    def role_tree(self, value: Value, role: Callable[[int], str | None]) -> str:
        """Its roles as `as_pmap` takes them."""
        roles = set(map(role, value.leaves)) or {None}
        if len(roles) == 1:
            return literal(roles.pop())
        texts = {child.key: self.role_tree(child, role) for child in value.children if child.leaves}
        if value.kind is tuple:
            return tuple_text(texts.get(child.key, "None") for child in value.children)
        usual = max(texts.values(), key=[*texts.values()].count)
        others = [f"{literal(key)}: {text}" for key, text in texts.items() if text != usual]
        return f"{{{', '.join([*others, f'...: {usual}'])}}}"

    def twin(self, value: Value) -> Value | None:
        """A part of the arguments with the same containers and forms, to build specs from."""
        structure, forms = value.structure, [self._forms[i] for i in value.leaves]
        for argument in self._signature.dynamic:
            for part in argument.subtrees():
                same_forms = [self._forms[i] for i in part.leaves] == forms
                if same_forms and part.structure == structure:
                    return part
        return None

    def inexpressible(self, value: Value) -> Iterator[Value]:
        """The parts that mix roles in a container that no short expression can rebuild."""
        if self.form(value) is not None:
            return
        if value.kind in (tuple, list, dict) or (value.is_updatable and self.twin(value)):
            for child in value.children:
                yield from self.inexpressible(child)
        else:
            yield value


def display(value: Value, parts: Sequence[str]) -> str:
    """A tuple, list or dict like `value`."""
    if value.kind is dict:
        items = (f"{literal(child.key)}: {text}" for child, text in zip(value.children, parts))
        return f"{{{', '.join(items)}}}"
    return tuple_text(parts) if value.kind is tuple else f"[{', '.join(parts)}]"


def _updated(value: Value, base: str, changes: Sequence[tuple[Value, str]]) -> str:
    """`base`, which is a container like `value`, with some children replaced."""
    if issubclass(value.kind, Mapping) and not dataclasses.is_dataclass(value.kind):
        items = ", ".join(f"{literal(child.key)}: {text}" for child, text in changes)
        merged = f"{{**{base}, {items}}}"
        return merged if value.kind is dict else f"type({value.path})({merged})"
    fields = ", ".join(f"{child.key}={text}" for child, text in changes)
    if issubclass(value.kind, tuple):
        return f"{base}._replace({fields})"
    if callable(getattr(value.kind, "replace", None)):  # as Flax and chex give their dataclasses
        return f"{base}.replace({fields})"
    return f"dataclasses.replace({base}, {fields})"
