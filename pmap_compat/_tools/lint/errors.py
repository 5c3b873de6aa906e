"""The two ways in which `check` fails. Both end in a message and exit status 2."""

from __future__ import annotations


class SourceError(Exception):
    """One file cannot be read, parsed or rewritten. The others are still checked."""


class UsageError(Exception):
    """The command line or the settings are wrong, so nothing is checked."""
