"""`pmap-compat doctor`: what is installed, and whether each restored behaviour works here."""

from __future__ import annotations

import argparse
import collections
import os
import platform
import warnings
from collections.abc import Callable

from pmap_compat import __version__, _patch
from pmap_compat._tools.launch import options
from pmap_compat._tools.launch.settings import cpu_environment


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu-devices", type=options.device_count, metavar="N", help="check on N CPU devices"
    )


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
        with _patch.install():
            problems = _patch.failures() | {name: _problem(check) for name, check in CHECKS.items()}
    for name, problem in problems.items():
        print(f"FAILED  {name}: {problem}" if problem else f"ok      {name}")
    return int(any(problems.values()))


def _problem(check: Callable[[], bool]) -> str:
    try:
        return "" if check() else "it does not behave as the legacy engine did"
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
