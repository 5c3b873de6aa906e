"""Makes sure that `pmap_compat` is imported wherever a fix names it."""

from __future__ import annotations

import ast
import re
from collections import Counter

from pmap_compat._tools.check.analysis.module import Module
from pmap_compat._tools.check.findings import UseOurs
from pmap_compat._tools.source.scopes import bound_name
from pmap_compat._tools.source.statements import insert_after, insert_at_top
from pmap_compat._tools.source.syntax import end, start
from pmap_compat._tools.source.text import Edit

PACKAGE = "pmap_compat"


class PackageImport:
    """The new import goes beside that of jax, so it is as lazy or as optional as that one."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._added: dict[tuple[ast.stmt | None, str], None] = {}
        self._replaced_uses: Counter[str] = Counter()
        # By the id of a block: its first import from jax or us, and its first of our package.
        self._related: dict[int, ast.alias] = {}
        self._ours: dict[int, ast.alias] = {}
        for alias in sorted(module.tree.all(ast.alias), key=start):
            name, statement = module.names.imported(alias), module.tree.statement(alias)
            in_class = isinstance(module.scopes.scope_of(statement), ast.ClassDef)
            if name.partition(".")[0] in ("jax", PACKAGE) and not in_class:
                block = id(module.tree.block(statement))
                self._related.setdefault(block, alias)
                if name == PACKAGE:
                    self._ours.setdefault(block, alias)

    def name_for(self, fix: UseOurs) -> str:
        """What to call the package in this fix; notes the import that this needs."""
        scopes = self._module.scopes
        self._replaced_uses.update(_names_in(fix.node) - _names_in(fix.argument))
        root = node = fix.node
        while isinstance(root, ast.Attribute):
            root = root.value
        for alias in self._run_before(node, self._ours):
            if self._is_ours(bound_name(alias), node, scopes.scope_of(alias)):
                return bound_name(alias)
        anchors = self._anchors(node, root)
        home = scopes.scope_of(anchors[0]) if anchors[0] else self._module.tree.root
        name = PACKAGE
        while scopes.owner(name, node) and not self._is_ours(name, node, home):
            name += "_"
        self._added.update(dict.fromkeys((anchor, name) for anchor in anchors))
        return name

    def edits(self, *, drop_unused: bool) -> list[Edit]:
        text, edits = self._module.text, []
        for anchor, name in self._added:
            spelled = PACKAGE if name == PACKAGE else f"{PACKAGE} as {name}"
            if anchor is None:
                edits.append(
                    insert_at_top(self._module.text, self._module.tree, f"import {spelled}")
                )
            elif drop_unused and name == PACKAGE and (alias := self._left_unused(anchor)):
                edits.append(Edit(text.start(alias), text.end(alias), spelled))
            else:
                edits.append(insert_after(text, self._sorted_place(anchor), f"import {spelled}"))
        return edits

    def _is_ours(self, name: str, node: ast.AST, scope: ast.AST) -> bool:
        scopes, names = self._module.scopes, self._module.names
        return scopes.owner(name, node) is scope and all(
            isinstance(binding, ast.alias) and names.imported(binding) == PACKAGE
            for binding in scopes.bound_in(scope, name)
        )

    def _run_before(self, node: ast.AST, imports: dict[int, ast.alias]) -> list[ast.alias]:
        """Those of `imports` that have run whenever `node` does, outermost first."""
        tree = self._module.tree
        blocks = [tree.block(c) for c, _ in tree.ancestry(node) if isinstance(c, ast.stmt)]
        found = (imports.get(id(block)) for block in reversed(blocks))
        return [alias for alias in found if alias and end(alias) <= start(node)]

    def _anchors(self, node: ast.expr, root: ast.expr) -> list[ast.stmt | None]:
        """The statements to import after; None stands for the top of the file."""
        tree, scopes = self._module.tree, self._module.scopes
        if earlier := self._run_before(node, self._related):
            return [tree.statement(earlier[0])]
        if isinstance(root, ast.Name):  # as after `try: import jax`
            owner = scopes.owner(root.id, root)
            imports = [b for b in scopes.reaching(root) if isinstance(b, ast.alias)]
            if imports and all(scopes.scope_of(alias) is owner for alias in imports):
                return [tree.statement(alias) for alias in imports]
        return [None]

    def _sorted_place(self, anchor: ast.stmt) -> ast.stmt:
        """The last of the plain imports straight after `anchor` that sort before ours."""
        block = self._module.tree.block(anchor)
        for following in block[block.index(anchor) + 1 :]:
            if not isinstance(following, ast.Import) or following.names[0].name.lower() > PACKAGE:
                break
            if following.lineno != end(anchor)[0] + 1:
                break
            anchor = following
        return anchor

    def _left_unused(self, anchor: ast.stmt) -> ast.alias | None:
        """The name in `import jax`, if the fixes take its last use and nothing else needs it."""
        module = self._module
        if not isinstance(anchor, ast.Import) or [a.name for a in anchor.names] != ["jax"]:
            return None
        name = bound_name(alias := anchor.names[0])
        if module.tree.parents[anchor] is not module.tree.root:
            return None
        if not 0 < self._replaced_uses[name] == len(module.scopes.loads[name]):
            return None
        # JAX reads the environment on import, so the moment of that import can matter.
        if len(module.scopes.binders[name]) > 1 or re.search("environ|putenv", module.text.code):
            return None
        # A string may be an annotation, a doctest or an entry of __all__.
        mention = re.compile(rf"\b{re.escape(name)}\b")
        strings = (node.value for node in module.tree.all(ast.Constant))
        return None if any(isinstance(s, str) and mention.search(s) for s in strings) else alias


def _names_in(node: ast.AST | None) -> Counter[str]:
    return Counter(n.id for n in (ast.walk(node) if node else ()) if isinstance(n, ast.Name))
