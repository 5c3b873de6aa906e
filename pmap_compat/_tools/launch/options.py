"""Options shared by the command line and the pytest plugin."""

from __future__ import annotations

import argparse

_MOST_CPU_DEVICES = 4096  # each has threads of its own


def device_count(word: str) -> int:
    count = positive_integer(word)
    if count > _MOST_CPU_DEVICES:
        raise argparse.ArgumentTypeError(f"{word} is past the limit of {_MOST_CPU_DEVICES} devices")
    return count


def positive_integer(word: str) -> int:
    if not (word.isdecimal() and len(word) < 19 and int(word) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {word!r}")
    return int(word)
