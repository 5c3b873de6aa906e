"""Record and compare inside the test process, which saves importing jax again."""

import contextlib

from pmap_compat._tools.compare.comparison import compare, part_for
from pmap_compat._tools.compare.folder import PROGRAM, Folder
from pmap_compat._tools.compare.journal import merge_journals
from pmap_compat._tools.compare.model import Limits, Tolerance
from pmap_compat._tools.compare.task import Task
from pmap_compat._tools.trace import watching
from pmap_compat._tools.trace.spool import Spool


def watch(program, task=None, baseline=()):
    task = task or Task(Limits())
    with Spool.temporary() as spool, contextlib.ExitStack() as undo:
        task.save(spool, baseline)
        watching.watch(spool.folder, undo)
        program()
        return merge_journals(spool, task.limits, "test")


def compare_with(path, program, *, replay=False, ignore=()):
    parts = Folder(path).load(PROGRAM)
    task = Task(parts[0].limits, baseline=(str(path), PROGRAM), replay=replay)
    run = watch(program, task, parts)
    return compare(part_for(parts, run), run, Tolerance(), ignore)


def record_then_compare(path, before, after, **options):
    Folder(path).save(PROGRAM, watch(before))
    return compare_with(path, after, **options)
