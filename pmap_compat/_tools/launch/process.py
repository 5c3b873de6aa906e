"""Run the program in a new interpreter, and end as it did."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_RELAYED = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")
_STOPPING = ("SIGINT", "SIGTERM")


class Outcome(NamedTuple):
    status: int  # minus the signal's number, if one ended the program
    stopped_by: int | None  # a signal to stop, even if the program handled it and exited well

    def describe(self) -> str | None:
        """Why the program cannot be said to have run to its end, if it cannot."""
        if self.status > 0:
            return f"the program exited with status {self.status}"
        if number := -self.status or self.stopped_by:
            return f"the program was stopped by signal {number} ({signal.strsignal(number)})"
        return None


def become(program: Sequence[str], variables: Mapping[str, str]) -> int:
    """Replace this process with the program, which keeps its id, signals and exit status."""
    if os.name != "posix":  # elsewhere `exec` returns to the shell while the program runs
        return supervise(program, variables).status
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, _command(program), _environment(variables))


def supervise(program: Sequence[str], variables: Mapping[str, str]) -> Outcome:
    """Run the program as a child, passing on the signals that are meant for it."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []
    stopped_by = None

    def relay(number: int, _: object) -> None:
        nonlocal stopped_by
        name = signal.Signals(number).name
        if name in _STOPPING:
            stopped_by = number
        if child is None:
            early.append(number)
        elif not (name in _FROM_KEYBOARD and _has_keyboard()):  # or the child has it already
            child.send_signal(number)

    with contextlib.ExitStack() as undo:
        for number in (getattr(signal, name) for name in _RELAYED if hasattr(signal, name)):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup: the child inherits it
                undo.callback(signal.signal, number, signal.signal(number, relay))
        child = subprocess.Popen(_command(program), env=_environment(variables), close_fds=False)
        for number in early:
            child.send_signal(number)
        return Outcome(child.wait(), stopped_by)


def exit_like(status: int) -> int:
    """Die of the signal that `status` stands for, so that a shell loop stops too; or return it."""
    if status >= 0:
        return status
    sys.stdout.flush()
    sys.stderr.flush()
    # After a crash, a core dump of the launcher would only overwrite the program's.
    if -status in (getattr(signal, name, None) for name in (*_STOPPING, "SIGHUP", "SIGPIPE")):
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return 128 - status


def _has_keyboard() -> bool:
    """Whether the terminal sends Ctrl-C to this process group, and so to the child as well."""
    if os.name != "posix":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _command(program: Sequence[str]) -> list[str]:
    """This interpreter with the options that it was given, bar those that skip `startup/`."""
    flags = sys.flags
    switches = {
        "O": flags.optimize,
        "b": flags.bytes_warning,
        "B": flags.dont_write_bytecode,
        "s": flags.no_user_site,
        "P": getattr(flags, "safe_path", False),
        "u": getattr(sys.__stdout__, "write_through", False),
    }
    options = [f"-{letter * level}" for letter, level in switches.items() if level]
    options += [f"-W{option}" for option in sys.warnoptions]
    options += [f"-X{k}" if v is True else f"-X{k}={v}" for k, v in sys._xoptions.items()]
    return [sys.executable, *options, *program]


def inherited_environment() -> dict[str, str]:
    """Our environment, without what `python -E` or `-I` was told to ignore."""
    ignoring = sys.flags.ignore_environment
    return {k: v for k, v in os.environ.items() if not (ignoring and k.startswith("PYTHON"))}


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    return {**inherited_environment(), **variables}
