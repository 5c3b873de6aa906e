"""`pmap-compat doctor`: what is installed, and whether each part of the shim works here."""

from __future__ import annotations

import argparse
import collections
import functools
import os
import platform
import warnings
from collections.abc import Callable, Iterator

from pmap_compat import __version__, _patch
from pmap_compat._tools.cli._help import end_with_example
from pmap_compat._tools.launch import flags
from pmap_compat._tools.launch.settings import cpu_environment


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu-devices", type=flags.device_count, metavar="N", help="check on N CPU devices"
    )
    end_with_example(parser, "doctor --cpu-devices 8")


def execute(args: argparse.Namespace) -> int:
    if args.cpu_devices:
        os.environ.update(cpu_environment(args.cpu_devices, os.environ))
    import jax

    from pmap_compat import _jax
    from pmap_compat._patch.checks import CHECKS

    print(f"pmap_compat {__version__}, JAX {jax.__version__}, Python {platform.python_version()}")
    kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    print("devices:", ", ".join(f"{number} x {kind}" for kind, number in kinds.items()))
    if _jax.LEGACY_ENGINE_IS_DEFAULT:
        print("This JAX still has the legacy engine, so there is nothing to restore.")
        return 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The same failures are listed below.
        extras = list(_extras())
        with _patch.install():
            problems = _patch.failures() | {name: _problem(check) for name, check in CHECKS.items()}
    for name, problem in problems.items():
        print(f"FAILED  {name}: {problem}" if problem else f"ok      {name}")
    print("extras, which are optional and change no answer:")
    for state, description in extras:
        print(f"{state:7} {description}")
    return int(any(problems.values()) or any(state == "FAILED" for state, _ in extras))


def _extras() -> Iterator[tuple[str, str]]:
    from pmap_compat._jax import extras
    from pmap_compat._tools import extras_trial

    plain = functools.cache(lambda: extras_trial.observe([]))
    for extra in extras.ALL:
        if not extra.applies:
            why = "PMAP_COMPAT_PLAIN is set" if extras.is_plain() else "this JAX does not need it"
            yield "off", f"{extra.name}: {why}"
        elif not extra.on:
            yield "off", f"{extra.name}: {extra.problem()}, so {extra.without}"
        elif problem := extra.problem() or _problem(
            lambda: extras_trial.compare(extra, plain()),  # noqa: B023
            "its answers differ from the plain path's",
        ):
            yield (
                "FAILED",
                f"{extra.name}: {problem}. Set PMAP_COMPAT_PLAIN=1 to do without extras.",
            )
        else:
            yield "on", f"{extra.name}: {extra.does} ({extras_trial.evidence(extra)})"


def _problem(
    check: Callable[[], bool], failure: str = "it does not behave as the legacy engine did"
) -> str:
    try:
        return "" if check() else failure
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
