"""The closing lines of a command's `--help`."""

from __future__ import annotations

import argparse
import textwrap


def end_with_example(parser: argparse.ArgumentParser, example: str, note: str = "") -> None:
    """`example` is a command line, without the leading `pmap-compat`."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parts = textwrap.fill(note, 78), f"example:\n  pmap-compat {example}"
    parser.epilog = "\n\n".join(filter(None, parts))
