"""What a rule is, what it reports, and the fixes that it can ask for."""

from __future__ import annotations

import ast
import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pmap_compat._tools.lint.analysis.module import Module
from pmap_compat._tools.lint.files.document import Location


@dataclass(frozen=True)
class UseOurs:
    """Replace `node` by `pmap_compat.<name>`, called on `argument` if there is one."""

    node: ast.expr
    name: str
    argument: ast.expr | None = None


@dataclass(frozen=True)
class ImportOurs:
    """Take one name of a `from jax import ...` from pmap_compat instead."""

    node: ast.alias


@dataclass(frozen=True)
class Respell:
    """Replace the last part of a dotted name."""

    node: ast.Attribute
    attribute: str


@dataclass(frozen=True)
class Remove:
    node: ast.stmt


Fix = UseOurs | ImportOurs | Respell | Remove


class Remedy(enum.IntEnum):
    """The least that makes code with a removed name run unedited."""

    RUN = 1
    ALIASES = 2
    UPGRADE = 3

    @property
    def label(self) -> str:
        return {"RUN": "run", "ALIASES": "run --aliases", "UPGRADE": "upgrade"}[self.name]


class Removal(NamedTuple):
    name: str
    remedy: Remedy


class Match(NamedTuple):
    """What a rule found, in terms of the syntax tree."""

    node: ast.AST
    changed: str
    advice: str
    fix: Fix | None = None
    safe: bool = False
    removal: Removal | None = None
    imported_by: ast.alias | None = None


class Rule(NamedTuple):
    code: str
    name: str
    summary: str
    page: str
    find: Callable[[Module], Iterable[Match]]


class Finding(NamedTuple):
    """A match in terms of the file. It holds no syntax tree, so a long scan stays small."""

    rule: Rule
    location: Location
    changed: str
    advice: str
    fix: str | None  # "safe" or "unsafe"
    removal: Removal | None
