"""Telling a signal to the launcher alone from one that reached its program as well.

Ctrl-C, `timeout` and batch schedulers signal every process of a job, and nothing in a signal says
who else got it. So an idle process stands beside the program: what it got, the program got.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Sequence

# It keeps the signals blocked, and soon forgets one that the launcher never asks about.
_SOURCE = """
import os, select, signal, time
seen = {}
while True:
    asked = select.select([0], [], [], 0.5)[0]
    for number in signal.sigpending():
        seen[signal.sigwait([number])] = time.monotonic()
    if asked:
        question = os.read(0, 1)
        if not question:
            break
        recent = question[0] in seen and time.monotonic() - seen.pop(question[0]) < 1
        os.write(1, b"y" if recent else b"n")
"""


@contextlib.contextmanager
def witness(numbers: Collection[int], program: Sequence[str]) -> Iterator[Callable[[int], bool]]:
    """Give a test of whether a signal that has just come went to the whole job."""
    # With the program's words, so that a kill by command line takes both of them or neither.
    command = [sys.executable, "-I", "-S", "-c", _SOURCE, *program]
    with _blocked(numbers):
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def saw(number: int) -> bool:
        assert process.stdin and process.stdout
        with _blocked(numbers), contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), bytes([number]))
            return os.read(process.stdout.fileno(), 1) == b"y"
        return False

    with process:
        try:
            yield saw
        finally:
            process.kill()


@contextlib.contextmanager
def _blocked(numbers: Collection[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
