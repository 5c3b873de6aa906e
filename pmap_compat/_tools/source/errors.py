"""The failure of one file. Like a wrong call, it ends in a message and exit status 2."""

from __future__ import annotations


class SourceError(Exception):
    """One file cannot be read, parsed or rewritten. The others are still checked."""
