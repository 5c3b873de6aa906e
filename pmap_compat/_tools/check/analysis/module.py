"""Everything that a rule may ask about one file."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from functools import cached_property

from pmap_compat._older import Entry
from pmap_compat._tools.check.analysis.context import Context
from pmap_compat._tools.check.analysis.flow import Flow
from pmap_compat._tools.check.analysis.guards import Condition, Conditions, Guards
from pmap_compat._tools.check.analysis.patches import patched
from pmap_compat._tools.check.analysis.pmaps import Pmaps
from pmap_compat._tools.check.analysis.uses import Use, entry_for, uses
from pmap_compat._tools.source.names import Names, Reference
from pmap_compat._tools.source.scopes import Scopes
from pmap_compat._tools.source.text import Text
from pmap_compat._tools.source.tree import Tree


class Module:
    def __init__(self, text: Text, root: ast.Module, context: Context) -> None:
        self.text = text
        self.context = context
        self.tree = Tree(root)
        self.scopes = Scopes(self.tree)
        self.names = Names(self.tree, self.scopes, context.in_jax)
        self.guards = Guards(self.tree, self.names, context.version)
        self.flow = Flow(self.tree, self.scopes, self.names)
        self.pmaps = Pmaps(self.tree, self.scopes, self.names, self.flow)

    @cached_property
    def patched(self) -> set[str]:
        return patched(self.tree, self.names)

    @cached_property
    def uses(self) -> list[Use]:
        return list(uses(self.tree, self.scopes, self.names))

    @cached_property
    def removed(self) -> list[tuple[Use, Entry]]:
        """The unguarded uses of what the table lists, each cut down to the part that is gone."""
        found = []
        for node, name in self.uses:
            if entry := entry_for(name):
                while isinstance(node, ast.Attribute) and name.startswith(f"{entry.name}."):
                    node, name = node.value, name.rpartition(".")[0]
                if not self._is_variable(node) and not self.is_guarded(node, name):
                    found.append((Use(node, name), entry))
        return found

    def _is_variable(self, node: ast.AST) -> bool:
        """As `m` is after `m = jax.tree_map`. The assignment is what has to change."""
        is_bound = isinstance(node, ast.Name) and bool(self.scopes.reaching(node))
        return is_bound and self.names.origin(node) is None

    def unguarded(self, removed: Collection[str]) -> Iterator[Reference]:
        """The references to removed names that would fail on a JAX without them."""
        for reference in self.names.references(removed):
            if not self.is_guarded(reference.node, reference.name):
                yield reference

    def is_guarded(self, node: ast.AST, name: str) -> bool:
        def exists(other: str) -> bool:
            return other != name and entry_for(other) is None

        conditions = self.to_fail(node, name)
        return conditions is None or not all(condition.holds(exists) for condition in conditions)

    def to_fail(self, node: ast.AST, name: str) -> Conditions:
        """As `Guards.to_fail`, but a guard on an import also covers the uses of what it imports."""
        conditions, origin = self.guards.to_fail(node, name), self.names.origin(node)
        if conditions is not None and origin and (imported := self.names.spelled(origin)):
            of_import = self.guards.to_fail(origin, imported)
            conditions += [Condition((imported,), True)] if of_import is None else of_import
        return conditions
