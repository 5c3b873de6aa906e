"""`pmap-compat migrate`: take a program off pmap, and prove the result."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pmap_compat._errors import count
from pmap_compat._tools.cli._launcher import (
    add_program_arguments,
    baseline_command,
    check_output,
    say,
    variables,
)
from pmap_compat._tools.launch import flags
from pmap_compat._tools.launch.process import supervise, unwinding_when_stopped
from pmap_compat._tools.source.changes import save_all, unified
from pmap_compat._tools.source.text import SourceError
from pmap_compat._tools.trace import reliance

if TYPE_CHECKING:
    from pmap_compat._tools.migrate.migration import Migration

_FIRST_WORDS = (
    "the program will run at least twice, each time in a fresh copy of {}. The files that it "
    "writes, such as checkpoints, are discarded; anything else that it does happens each time."
)


def configure(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser, baseline=False, example="migrate --write train.py --steps 20")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--write", action="store_true", help="edit the files, if the result is proven"
    )
    mode.add_argument("--diff", action="store_true", help="print the proven change as a patch")
    parser.add_argument(
        "--calls",
        type=flags.positive_integer,
        default=3,
        metavar="N",
        help="compare the first N calls of each function closely, and later ones at fewer "
        "elements (default: %(default)s)",
    )
    parser.add_argument(
        "--stop-after",
        type=flags.positive_integer,
        metavar="N",
        help="end the program once any function has been called N times",
    )
    parser.add_argument("--json", metavar="FILE", help="also write the plans to FILE as JSON")


@baseline_command
def execute(args: argparse.Namespace) -> int:
    if args.json is not None:
        check_output(args, "--json", args.json)
    if args.diff and args.json == reliance.TERMINAL:
        args.refuse("argument --json: --diff has standard output; name a file")
    if args.program[0] == "-":
        args.refuse("the program runs twice, so it cannot come from standard input; name a file")
    with unwinding_when_stopped(), contextlib.ExitStack() as cleanup:
        try:
            migration = _migrate(args, cleanup)
            status = _report(args, migration)
        except SourceError as error:
            _progress(str(error))
            return 2
    stopped_by = migration.first.stopped_by
    return -stopped_by if stopped_by else status


def _progress(message: str) -> None:
    sys.stdout.flush()  # Both may go to one file.
    say(f"pmap-compat migrate: {message}")


def _migrate(args: argparse.Namespace, cleanup: contextlib.ExitStack) -> Migration:
    # Not at the top: they import NumPy, and `pmap-compat --help` imports this module.
    from pmap_compat._tools.migrate.migration import migrate
    from pmap_compat._tools.migrate.project_files import Project
    from pmap_compat._tools.migrate.runner import Runner

    # The proof is a run on stock JAX, which has no virtual devices.
    args.cpu_devices, args.virtual_devices = args.cpu_devices or args.virtual_devices, None
    unshimmed = dict.fromkeys((option.name for option in flags.PROJECT_OPTIONS), None)
    unshimmed |= {"stock": True, "aliases": False, "oversubscribe": False}  # type: ignore[dict-item]
    stock = argparse.Namespace(**vars(args) | unshimmed)

    def launch(program: list[str], spool: str, is_stock: bool) -> tuple[str | None, int | None]:
        steady = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}
        outcome = supervise(
            program, variables(stock if is_stock else args, call_spool=spool) | steady
        )
        return outcome.describe(), outcome.stopped_by

    root = Path.cwd()
    script = Path(args.program[1]).resolve() if args.program[0] == "--" else None
    if script and not script.is_relative_to(root):
        root = script.parent
    project = Project(root, script)
    settings = {"calls": args.calls, "stop_after": args.stop_after}
    runner = Runner(project, args.program, launch, settings, cleanup)
    _progress(_FIRST_WORDS.format(root))
    _progress("watching the program as it is")
    first = runner.watch(output_to_stderr=args.diff or args.json == reliance.TERMINAL)
    return migrate(project, runner, first, bool(args.written_for), _progress)


def _report(args: argparse.Namespace, migration: Migration) -> int:
    from pmap_compat._tools.migrate.plans import plans_of
    from pmap_compat._tools.migrate.summary import summary

    show = say if args.diff or args.json == reliance.TERMINAL else print
    rewrite, problem = migration.rewrite, migration.problem
    plans = plans_of(migration) if args.json or not (args.write or args.diff) else []
    verified = sum(plan.verified for plan in plans)
    if not (args.write or args.diff):
        show(
            "\n"
            + "\n\n".join(
                [*map(str, plans), f"{verified} of {count(len(plans), 'plan')} verified."]
            )
        )
    elif rewrite and not problem:
        if args.write:
            save_all(rewrite.changes)
        else:
            sys.stdout.buffer.writelines(line for x in rewrite.changes for line in unified(x))
            sys.stdout.flush()
        show("\n" + summary(migration, rewrite))
    if migration.first.was_stopped:  # It was asked for, so it is no failure.
        _progress(
            f"--stop-after {args.stop_after} ended the program. What it does later, such as an "
            "evaluation, is unknown, and the values that it may touch keep their axis."
        )
    if problem:
        _progress(problem + "\nNo file was changed." * args.write)
    if args.json is not None:
        fields = {
            "version": 1,
            "functions": [dataclasses.asdict(plan) for plan in plans],
            "problems": [problem] if problem else [],
            "stopped": migration.first.was_stopped,
        }
        reliance.write_file(args.json, json.dumps(fields, indent=2))
    return int(bool(problem) or not (args.write or args.diff or verified == len(plans)))
