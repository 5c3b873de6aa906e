"""Making the CPU collectives of several processes meet, even if their programs differ.

From JAX 0.12, a collective meets those with the same two numbers: one for the launch, derived from
the program's text, and its own, from its place among all the instructions. A constant, a line
number or a callback that only one process has then hangs the job. We replace both by numbers that
depend on the collectives alone. If ours disagree too, the job hangs as it would have anyway.

JAX 0.12.0 gives every collective the same number of its own, which does no harm. After it, neither
a compiler option nor a channel id sets that number, so we edit the stored executable.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax

from pmap_compat._errors import UnsupportedJaxError
from pmap_compat._jax import CPU_COLLECTIVES_PAIR_BY_PLACE, CPU_LAUNCHES_PAIR_BY_TEXT
from pmap_compat._jax.private_names import DIRECT_LAUNCH
from pmap_compat._jax.types import Device

LABEL = "pmap_collective_"  # a name scope, followed by the collective's place in the body
_COLLECTIVE = re.compile(
    r"^\s*(?:ROOT )?%(\S+) = .*? (all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\((.*)$",
    re.MULTILINE,
)
_VARINT = rb"[\x80-\xff]*[\x00-\x7f]"


def is_by_text(platform: str) -> bool:
    return platform == "cpu" and CPU_LAUNCHES_PAIR_BY_TEXT


def is_by_place(platform: str) -> bool:
    return platform == "cpu" and CPU_COLLECTIVES_PAIR_BY_PLACE


def edits_executables(platform: str) -> bool:
    return is_by_place(platform) and DIRECT_LAUNCH.on


def not_stored() -> contextlib.AbstractContextManager[None]:
    """Keep what is compiled out of JAX's persistent cache, so that it is never loaded from there.

    A loaded executable leaves out its machine code when it is stored again, for `renumbered`.
    """
    return DIRECT_LAUNCH.private.least_time_to_store(math.inf)


def collectives_in(compiled: jax.stages.Compiled) -> dict[str, int]:
    """The instruction of each collective that is left after compiling, and our number for it."""
    numbers, seen = {}, collections.Counter[str]()
    for name, kind, rest in _COLLECTIVE.findall(compiled.as_text() or ""):
        identity = " ".join([kind, *re.findall(rf"{LABEL}\d+", rest)])
        seen[identity] += 1
        numbers[name] = zlib.crc32(f"{identity} {seen[identity]}".encode()) % 2**28 + 1
    return numbers


def renumbered(compiled: Any, numbers: dict[str, int]) -> Any:
    """The runtime's executable, with these numbers."""
    executable = compiled.runtime_executable()
    stored = bytearray(executable.serialize())
    for name, number in numbers.items():
        start, end = _place_of_number(stored, name)
        # As long as the old number, so that no enclosing length changes.
        digits = [number >> 7 * i & 0x7F for i in range(end - start)]
        stored[start:end] = [*(digit | 0x80 for digit in digits[:-1]), digits[-1]]
    unloaded = compiled._executable._unloaded_executable
    try:
        return executable.client.deserialize_executable(
            bytes(stored), unloaded.device_list, None, list(unloaded.host_callbacks)
        )
    except jax.errors.JaxRuntimeError as error:  # as with `jax_share_binary_between_hosts`
        raise _cannot_pair("it does not load an executable that was compiled elsewhere") from error


def number_in(executable: Any, name: str) -> int:
    """The number by which the runtime pairs the collective instruction `name`."""
    stored = executable.serialize()
    start, end = _place_of_number(stored, name)
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(stored[start:end]))


def _place_of_number(stored: bytes | bytearray, name: str) -> tuple[int, int]:
    # An instruction's name, its module's name and id, then a collective's first parameter.
    pattern = rb"\n%s%s\x12%sjit_[\w.-]*(?:\x18%s)?\x92\x01%s\n%s\x08(%s)" % (
        re.escape(bytes([len(name)])),
        re.escape(name.encode()),
        *[_VARINT] * 5,
    )
    places = [found.span(1) for found in re.finditer(pattern, stored)]
    if len(places) != 1 or places[0][1] - places[0][0] < 4:
        raise _cannot_pair(f"it stores {name} in a form that pmap_compat does not know")
    return places[0]


def _cannot_pair(reason: str) -> UnsupportedJaxError:
    """This process cannot just launch without our numbers: the others may be using them."""
    return UnsupportedJaxError(
        f"pmap: cannot pair this program's collectives with those of the other processes on JAX "
        f"{jax.__version__}, because {reason}. Set PMAP_COMPAT_PLAIN=1 for all the processes; they "
        "must then compile the same program."
    )


class NumberedLaunches:
    """Numbers launches by their order on a set of devices."""

    _counters: ClassVar[dict[tuple[int, ...], Iterator[int]]] = {}

    def __init__(self, executable: Any, devices: Sequence[Device]) -> None:
        ids = tuple(device.id for device in devices)
        start = zlib.crc32(repr(ids).encode())
        self._executable = executable
        self._numbers = self._counters.setdefault(ids, itertools.count(start))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executable, name)

    def execute_sharded(self, arguments: Any, with_tokens: bool = False, **unknown: Any) -> Any:
        positive_int32 = next(self._numbers) % (2**31 - 1) + 1
        return self._executable.execute_sharded(arguments, with_tokens, positive_int32, **unknown)
