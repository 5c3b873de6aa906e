"""What a recording holds. docs/baselines.md describes the same as a file format."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

STATIC_FIELD = "static "  # begins the kind of a node that is a static field of its parent


class BaselineError(Exception):
    """A baseline cannot be read or written; the message names the cause and the way out."""


@dataclass(frozen=True)
class Limits:
    calls: int | None = 5  # stored per function; None for all
    elements: int = 65_536  # larger arrays are summarized


class Tolerance(NamedTuple):
    """`abs(new - old) <= atol + rtol * abs(old)`. None leaves the choice to the comparator."""

    rtol: float | None = None
    atol: float | None = None

    def relative(self, epsilon: float = 0.0) -> float:
        return max(DEFAULT_TOLERANCE, 2 * epsilon) if self.rtol is None else self.rtol

    def absolute(self, peak: float) -> float:
        # A fixed default would pass any change to small values, such as Adam's second moments.
        return DEFAULT_TOLERANCE * min(1.0, peak) if self.atol is None else self.atol


DEFAULT_TOLERANCE = 1e-5
AUTOMATIC, EXACT = Tolerance(), Tolerance(0, 0)


class Noise(NamedTuple):
    """How far a result moves when the inputs of its call move by one unit in the last place."""

    largest: float = 0.0
    typical: float = 0.0  # the median over its elements
    sums: float = 0.0  # the largest among the block sums of its summary

    def __or__(self, other: Noise) -> Noise:
        return Noise(*map(max, self, other))


NO_NOISE = Noise()


@dataclass(frozen=True)
class Summary:
    """Stands in for the elements of a large array that are not in its sample."""

    digest: str  # of all the elements
    nonfinite: str  # digest of where NaN and the infinities are
    blocks: bytes | memoryview  # float64 rows of (peak, norm, weighted sum, weighted sum)


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    storage: str  # the NumPy type code of `data`, wide enough to lose nothing
    data: bytes | memoryview  # every element, or a sample of them if there is a summary
    copies: int = 1  # how often `data` repeats: a replicated array is stored once
    summary: Summary | None = None


@dataclass(frozen=True)
class Node:
    """One node of a pytree."""

    path: str
    kind: str  # an array's dtype, a container's type, or a description of any other leaf
    array: Array | None = None


@dataclass(frozen=True)
class Call:
    process: int
    function: str
    number: int  # from 1, among the calls of functions of this name
    definition: str  # file:line
    site: str  # file:line
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    error: str | None = None  # the type of the exception, for a call that raised
    # These two are known of a run that is being compared, and are never stored in a baseline.
    moved: bool = False  # made through jit or shard_map, and numbered among such calls
    overall: int = 0  # its number among the calls of both kinds

    @property
    def key(self) -> tuple[int, str]:
        return self.process, self.function

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {node.path: node.array.shape for node in self.inputs + self.outputs if node.array}


@dataclass(frozen=True)
class Total:
    """All the calls of one function, stored or not."""

    calls: int
    ordered: bool  # false if threads or worker processes made some, in no repeatable order

    def __add__(self, other: Total | None) -> Total:
        other = other or Total(0, ordered=True)
        return Total(self.calls + other.calls, self.ordered and other.ordered)


@dataclass
class Recording:
    limits: Limits
    label: str = ""  # the program or the test
    environment: dict[str, Any] = field(default_factory=dict)
    process_count: int = 1
    totals: dict[tuple[int, str], Total] = field(default_factory=dict)  # by `Call.key`
    calls: list[Call] = field(default_factory=list)  # in the order in which they began
    traced: list[str] = field(default_factory=list)  # functions called under a transformation
    has_static_fields: bool = True  # false in format version 1
    # As above, for a run that is being compared.
    moved_totals: dict[tuple[int, str], Total] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def has_results(self) -> bool:
        return any(call.error is None for call in self.calls)

    @property
    def processes(self) -> list[int]:
        return sorted({process for process, _ in self.totals | self.moved_totals})
