"""Everything that a rule may ask about one file."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator

from pmap_compat._tools.lint.analysis.flow import Flow
from pmap_compat._tools.lint.analysis.guards import is_guarded
from pmap_compat._tools.lint.analysis.names import Names, Reference
from pmap_compat._tools.lint.analysis.pmaps import Pmaps
from pmap_compat._tools.lint.analysis.results import Results
from pmap_compat._tools.lint.analysis.scopes import Scopes
from pmap_compat._tools.lint.analysis.tree import Tree
from pmap_compat._tools.lint.text import Text


class Module:
    def __init__(self, text: Text, root: ast.Module) -> None:
        self.text = text
        self.tree = Tree(root)
        self.scopes = Scopes(self.tree)
        self.names = Names(self.tree, self.scopes)
        self.flow = Flow(self.tree, self.scopes, self.names)
        self.pmaps = Pmaps(self.tree, self.scopes, self.names, self.flow)
        self.results = Results(self.tree, self.names, self.flow, self.pmaps)

    def unguarded(self, removed: Collection[str]) -> Iterator[Reference]:
        """The references to removed names that would fail on a JAX without them."""
        for reference in self.names.references(removed):
            places = {reference.node, reference.imported_by or reference.node}
            if not any(self.is_guarded(place, reference.name) for place in places):
                yield reference

    def is_guarded(self, node: ast.AST, name: str) -> bool:
        return is_guarded(self.tree, self.names, node, name)
