"""Record and compare inside the test process, which saves importing jax again."""

from pmap_compat._tools.baseline import tap
from pmap_compat._tools.baseline.comparison import compare, part_for
from pmap_compat._tools.baseline.folder import PROGRAM, Folder
from pmap_compat._tools.baseline.journal import merge_journals
from pmap_compat._tools.baseline.model import Limits, Tolerance
from pmap_compat._tools.baseline.plan import LazyRecorder, Plan
from pmap_compat._tools.spool import Spool


def watch(program, plan=None):
    plan = plan or Plan(Limits())
    with Spool.temporary() as spool:
        plan.save(spool)
        with tap.tapped(), tap.observing(LazyRecorder(spool, first_process=True)):
            program()
        return merge_journals(spool, plan.limits, "test")


def record_then_compare(path, before, after):
    folder = Folder(path)
    folder.save(PROGRAM, watch(before))
    run = watch(after, Plan(Limits(), baseline=(str(path), PROGRAM)))
    return compare(part_for(folder.load(PROGRAM), run), run, Tolerance())
