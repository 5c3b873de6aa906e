"""The plan for one pmapped function, as data and as text."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator

from pmap_compat._errors import count
from pmap_compat._tools.files import printable

_EFFECTS = {
    "replicated": "the same on every device; it loses the leading axis",
    "batch": "split over the devices; the leading axis merges with the next",
    "rows": "one value for each device; it keeps the leading axis",
    "static": "a constant, as before",
}
_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class MigrationPlan:
    """How one pmapped function moves to plain JAX. `str` gives it as `pmap-compat migrate` does.

    Attributes:
      function: The qualified name of the mapped function.
      file: The file that defines it.
      line: The line of the definition.
      mapped_at: The `file:line` of the `pmap(...)`.
      target: "jit" or "shard_map"; None if no plan could be made.
      reasons: Why it is that target.
      roles: The role of each argument and result, by the largest subtrees that have one role.
      collectives: For "jit", the `file:line: code` of each collective that is to go.
      source: The new code, in plain JAX; empty if there is none.
      defines: The name of the function that `source` defines.
      adapter: An `as_pmap` call through which unchanged callers can use that function, or None.
      call_sites: The `file:line: code` of lines around the call that change, and their new text.
      warnings: What deserves a look before the move.
      verified: Whether the edited code ran and agreed: the whole program for the command,
        and `source` on the one call for `plan_migration`.
      calls: On how many calls that was tried.
      problem: If it is not verified, why.
    """

    function: str
    file: str
    line: int
    mapped_at: str
    target: str | None = None
    reasons: list[str] = dataclasses.field(default_factory=list)
    roles: dict[str, str] = dataclasses.field(default_factory=dict)
    collectives: list[str] = dataclasses.field(default_factory=list)
    source: str = ""
    defines: str | None = None
    adapter: str | None = None
    call_sites: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    verified: bool = False
    calls: int = 0
    problem: str | None = None

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield printable(f"{self.function} ({self.file}:{self.line}, mapped at {self.mapped_at})")
        if self.target:
            yield from _paragraph(f"Target: {self.target}, because {'; '.join(self.reasons)}.")
        if self.verified:
            yield f"  Verified: the edited code ran, and agreed on {count(self.calls, 'call')}."
        else:
            yield from _paragraph(f"NOT VERIFIED: {self.problem}")
        for warning in self.warnings:
            yield from _paragraph(f"Warning: {warning}")
        width = max(map(len, self.roles), default=0)
        roles = [
            f"{path:{width}}  {role:10}  {_EFFECTS[role]}" for path, role in self.roles.items()
        ]
        yield from _section("Roles:", roles)
        yield from _section("Collectives that go:", self.collectives)
        heading = "Source:" if self.verified else "A draft that FAILED verification:"
        yield from _section(heading, self.source.expandtabs().split("\n")[:-1])
        if self.verified:
            yield from _section("Until its callers move:", [self.adapter] if self.adapter else [])
            sites = (site.rpartition("  -> ") for site in self.call_sites)
            lines = [line for code, _, advice in sites for line in (code, f"    -> {advice}")]
            yield from _section("When its callers move:", lines)


def _paragraph(text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
        initial_indent="  ",
        subsequent_indent="    ",
    )


def _section(heading: str, lines: list[str]) -> Iterator[str]:
    if lines:
        yield from ("", f"  {heading}")
        yield from (f"    {printable(line)}".rstrip() for line in lines)
