"""Turn recordings into JSON that points into a run of bytes, and back, trusting nothing."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from pmap_compat._tools.compare.model import Array, Call, Limits, Node, Recording, Summary, Total
from pmap_compat._tools.compare.summary import BLOCK_COLUMNS, SAMPLE_SIZE, block_count

_STORAGE_TYPES = frozenset(
    {"|b1", "|i1", "|u1", "<i2", "<u2", "<i4", "<u4", "<i8", "<u8"}
    | {"<f2", "<f4", "<f8", "<c8", "<c16"}
)
_MOST_DIMENSIONS = 64
_LARGEST_COUNT = 2**62


class Encoder:
    """Hands array data to `write`, once for equal arrays: outputs are often the next inputs."""

    def __init__(self, write: Callable[[bytes | memoryview], object]) -> None:
        self._write = write
        self._size = 0
        self._offsets: dict[bytes, int] = {}

    def recording(self, recording: Recording) -> dict[str, Any]:
        return {
            "label": recording.label,
            "limits": vars(recording.limits),
            "environment": recording.environment,
            "process_count": recording.process_count,
            "functions": [
                {"process": process, "function": function, **vars(total)}
                for (process, function), total in sorted(recording.totals.items())
            ],
            "traced": recording.traced,
            "static_fields": recording.has_static_fields,
            "calls": [self.call(call) for call in recording.calls],
        }

    def call(self, call: Call) -> dict[str, Any]:
        stored = {name: x for name, x in vars(call).items() if name not in ("moved", "overall")}
        return stored | {
            "inputs": [self._node(node) for node in call.inputs],
            "outputs": [self._node(node) for node in call.outputs],
        }

    def _node(self, node: Node) -> dict[str, Any]:
        if (array := node.array) is None:
            return vars(node)
        fields = vars(array) | {"data": self._span(array.data)}
        if array.summary is not None:
            fields["summary"] = vars(array.summary) | {"blocks": self._span(array.summary.blocks)}
        return vars(node) | {"array": fields}

    def _span(self, data: bytes | memoryview) -> list[int]:
        key = hashlib.sha256(data).digest()
        if key not in self._offsets:
            self._write(data)
            self._offsets[key] = self._size
            self._size += len(data)
        return [self._offsets[key], len(data)]


def decode_recording(fields: Any, data: memoryview, version: int) -> Recording:
    """Raises ValueError unless `fields` is a complete and consistent recording."""
    limits = _get(fields, "limits", dict)
    functions = _items(fields, "functions", dict)
    recording = Recording(
        limits=Limits(_get(limits, "calls", int, None), _get(limits, "elements", int)),
        label=_get(fields, "label", str),
        environment=_get(fields, "environment", dict),
        process_count=_get(fields, "process_count", int),
        totals={
            (_get(entry, "process", int), _get(entry, "function", str)): Total(
                _get(entry, "calls", int), _get(entry, "ordered", bool)
            )
            for entry in functions
        },
        calls=[decode_call(call, data) for call in _items(fields, "calls", dict)],
        traced=_items(fields, "traced", str),
        has_static_fields=version > 1 and _get(fields, "static_fields", bool),
    )
    _require(recording.calls, "it holds no call")
    _require(len(recording.totals) == len(functions), "a function is listed twice")
    _require(recording.processes[-1:] < [recording.process_count], "a process is out of range")
    _require(
        not any(isinstance(value, (list, dict)) for value in recording.environment.values()),
        "the environment is not flat",
    )
    for (key, number), repeats in Counter((c.key, c.number) for c in recording.calls).items():
        total = recording.totals.get(key, Total(0, True))
        _require(1 <= number <= total.calls, "a call's number is out of range")
        _require(repeats == 1 or not total.ordered, "a call is listed twice")
    return recording


def decode_call(fields: Any, data: memoryview) -> Call:
    def nodes(name: str) -> tuple[Node, ...]:
        found = tuple(_decode_node(node, data) for node in _items(fields, name, dict))
        _require(len({node.path for node in found}) == len(found), "a leaf is listed twice")
        return found

    return Call(
        process=_get(fields, "process", int),
        function=_get(fields, "function", str),
        number=_get(fields, "number", int),
        definition=_get(fields, "definition", str),
        site=_get(fields, "site", str),
        inputs=nodes("inputs"),
        outputs=nodes("outputs"),
        error=_get(fields, "error", str, None),
    )


def _decode_node(fields: Any, data: memoryview) -> Node:
    array = _get(fields, "array", dict, None)
    return Node(
        _get(fields, "path", str),
        _get(fields, "kind", str),
        None if array is None else _decode_array(array, data),
    )


def _decode_array(fields: Any, data: memoryview) -> Array:
    shape, storage = tuple(_items(fields, "shape", int)), _get(fields, "storage", str)
    _require(len(shape) <= _MOST_DIMENSIONS, "an array has too many dimensions")
    _require(storage in _STORAGE_TYPES, "an array has an unknown storage type")
    size, dtype, copies = math.prod(shape), np.dtype(storage), _get(fields, "copies", int)
    _require(copies == 1 or (size and shape[:1] == (copies,)), "'copies' is not the row count")
    stored, summary = size // copies, None
    if (parts := _get(fields, "summary", dict, None)) is not None:
        _require(0 < size <= _LARGEST_COUNT and copies == 1, "a summary does not fit its shape")
        stored = min(size, SAMPLE_SIZE)
        rows = block_count(size) if dtype.kind in "fc" else 0
        summary = Summary(
            _get(parts, "digest", str),
            _get(parts, "nonfinite", str),
            _slice(parts, "blocks", data, rows * BLOCK_COLUMNS * 8),
        )
    elements = _slice(fields, "data", data, stored * dtype.itemsize)
    return Array(shape, storage, elements, copies, summary)


def _slice(fields: Any, name: str, data: memoryview, length: int) -> memoryview:
    span = _items(fields, name, int)
    _require(span[1:] == [length], f"the length of {name!r} does not fit the array's shape")
    _require(span[0] + length <= len(data), f"{name!r} lies outside the file")
    return data[span[0] : span[0] + length]


def _get(fields: Any, name: str, *kinds: type | None) -> Any:
    _require(isinstance(fields, dict) and name in fields, f"{name!r} is missing")
    return _checked(fields[name], name, *kinds)


def _items(fields: Any, name: str, kind: type) -> list[Any]:
    return [_checked(item, name, kind) for item in _get(fields, name, list)]


def _checked(value: Any, name: str, *kinds: type | None) -> Any:
    _require((None if value is None else type(value)) in kinds, f"{name!r} has the wrong type")
    _require(type(value) is not int or 0 <= value <= _LARGEST_COUNT, f"{name!r} is out of range")
    return value


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
