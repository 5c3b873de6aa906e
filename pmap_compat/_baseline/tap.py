"""What loads a pmapped function that release 0.1.0 pickled while it was recording."""

from __future__ import annotations

from typing import Any, NamedTuple


class Origin(NamedTuple):
    function: str
    definition: tuple[str, int]
    pmap_site: tuple[str, int]


def PmapFunction(target: Any, origin: Origin) -> Any:
    """The pickle holds a wrapper around the function, which now needs none."""
    return target
