"""JAX version numbers, as users write them."""

from __future__ import annotations

import re

Version = tuple[int, int, int]

OLDEST: Version = (0, 2, 0)
NEWEST: Version = (0, 12, 1)
# Libraries of late 2024 were written for this release, so advice prefers it to older ones.
USUAL: Version = (0, 4, 38)


def parse_version(text: str) -> Version:
    """`"0.4.38"` as `(0, 4, 38)`. `"0.5"` means 0.5.0, and a suffix such as `.dev1` is ignored."""
    pattern = r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4})(?:\.\d+|\.?(?:dev|rc|post|\+)[\w.+]*)?)?"
    match = re.fullmatch(pattern, text.strip(), re.ASCII) if isinstance(text, str) else None
    if match is None:
        error = ValueError if isinstance(text, str) else TypeError
        raise error(
            f"written-for must be the version of the JAX that the program last ran on, as text "
            f'such as "0.4.38", but is {text!r}.'
        )
    major, minor, patch = (int(part or 0) for part in match.groups())
    if not OLDEST <= (major, minor, patch) <= NEWEST:
        raise ValueError(
            f"written-for must name a JAX release from {format_version(OLDEST)} to "
            f"{format_version(NEWEST)}, but is {text!r}. Give the version of jax, not that of "
            "another library."
        )
    return major, minor, patch


def format_version(version: Version) -> str:
    return ".".join(map(str, version))
