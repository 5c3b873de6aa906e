"""`pmap-compat migrate`: plan each pmapped function's move to `jit` or `shard_map`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os

from pmap_compat._errors import count
from pmap_compat._tools.cli._program import (
    add_program_arguments,
    baseline_command,
    check_output,
    say,
    variables,
)
from pmap_compat._tools.launch.flags import positive_integer
from pmap_compat._tools.launch.process import supervise
from pmap_compat._tools.migrate.plan import MigrationPlan
from pmap_compat._tools.trace import reliance, watching
from pmap_compat._tools.trace.spool import Spool, read_lines


def configure(parser: argparse.ArgumentParser) -> None:
    example = "migrate --cpu-devices 8 --stop-after 3 train.py"
    add_program_arguments(parser, baseline=False, example=example)
    parser.add_argument(
        "--calls",
        type=positive_integer,
        default=3,
        metavar="N",
        help="plan from the first N calls of each function (default: %(default)s)",
    )
    parser.add_argument(
        "--stop-after",
        type=positive_integer,
        metavar="N",
        help="end the program once any function has been called N times",
    )
    parser.add_argument("--json", metavar="FILE", help="also write the plans to FILE as JSON")


@baseline_command
def execute(args: argparse.Namespace) -> int:
    is_piped = args.json == reliance.TERMINAL
    if is_piped:
        args.json = "/dev/stdout"
    if args.json is not None:
        check_output(args, "--json", args.json)
    settings = {"calls": args.calls, "stop_after": args.stop_after, "directory": os.getcwd()}
    with Spool.temporary() as spool:
        watching.save(spool, "pmap_compat._tools.migrate.watcher:Watcher", settings)
        outcome = supervise(args.program, variables(args, call_spool=str(spool.folder)))
        plans, was_stopped = collect(spool), any(spool.folder.glob("*.stopped"))
        problems = [] if spool.intact else ["some calls could not be watched, as printed above"]
    if failure := outcome.describe():
        problems.append(f"{failure}, so functions that it calls later have no plan")
    if not plans:
        problems.append("the program called no pmapped function")
    verified = sum(entry.verified for entry in plans)
    parts = [*map(str, plans), f"{verified} of {count(len(plans), 'plan')} verified."]
    (say if is_piped else print)("\n" + "\n\n".join(parts))
    if was_stopped:  # It was asked for, so it is no failure.
        say(
            f"pmap-compat migrate: --stop-after {args.stop_after} ended the program. A function "
            "that it first calls later, such as an evaluation, needs a larger number to get a plan."
        )
    for problem in problems:
        say(f"pmap-compat migrate: {problem}")
    if args.json is not None:
        functions = [dataclasses.asdict(entry) for entry in plans]
        fields = {
            "version": 1,
            "functions": functions,
            "problems": problems,
            "stopped": was_stopped,
        }
        reliance.write_file(args.json, json.dumps(fields, indent=2))
    if outcome.stopped_by:
        return -outcome.stopped_by
    return 0 if verified == len(plans) and not problems else 1


def collect(spool: Spool) -> list[MigrationPlan]:
    """The latest plan of each function, once for all the processes and variants that share it."""
    latest = {
        (file, key): MigrationPlan(**fields)
        for file in sorted(spool.folder.glob("*.plans"))
        for key, fields in read_lines(file)
    }
    called = {(x.function, x.mapped_at) for (_, key), x in latest.items() if key.isdecimal()}
    plans: dict[object, MigrationPlan] = {}
    for (_, key), entry in latest.items():
        place = entry.function, entry.mapped_at
        if not (key.startswith("traced") and place in called):
            kind = place, entry.target, entry.problem, *entry.roles.items(), *entry.warnings
            plans[kind] = max(plans.get(kind, entry), entry, key=lambda x: x.calls)
    return list(plans.values())
