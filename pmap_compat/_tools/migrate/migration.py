"""Takes a program off pmap: watch one run, rewrite, and keep the best rewrite that is proven."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

from pmap_compat._tools.migrate import plain_jit
from pmap_compat._tools.migrate.classes import Classes
from pmap_compat._tools.migrate.facts import Facts
from pmap_compat._tools.migrate.helper import JIT, SHARD_MAP
from pmap_compat._tools.migrate.project_files import Project
from pmap_compat._tools.migrate.proof import Proof, has_only_nan, prove, unsteady_parts
from pmap_compat._tools.migrate.rewrite import Rewrite, Rewriter
from pmap_compat._tools.migrate.runner import Run, Runner
from pmap_compat._tools.migrate.solution import Solution
from pmap_compat._tools.source.text import SourceError

_NO_MAPS = "the program called no pmapped function"
_NOT_REPEATABLE = (
    "the program's maps give other results each time that it runs, so nothing can be proven. "
    "Fix its seeds and the order of its data"
)


@dataclasses.dataclass
class Migration:
    project: Project
    first: Run
    facts: Facts
    classes: Classes
    rewrite: Rewrite | None = None  # the one that was tried last
    proof: Proof = dataclasses.field(default_factory=Proof)
    problem: str | None = None  # why there is no proven rewrite
    against_jit: list[str] = dataclasses.field(default_factory=list)  # for each of `facts.maps`
    setbacks: list[str] = dataclasses.field(default_factory=list)  # better rewrites that failed


def migrate(
    project: Project, runner: Runner, first: Run, keeps_defaults: bool, say: Callable[[str], None]
) -> Migration:
    """`keeps_defaults` says whether the run had the defaults of an older JAX."""
    project.complete(first.loaded)
    facts = Facts(project, first.reports, str(runner.copy))
    try:
        classes = Classes(project, facts)
    except Exception as error:  # Rows need no analysis, so a fault in ours only costs the axes.
        facts.forget_arrays(f"its code could not be analysed ({error!r})")
        classes = Classes(project, facts)
    migration = Migration(project, first, facts, classes)
    texts = "".join(file.text.code for file in project.files.values())
    defaults = facts.old_defaults if keeps_defaults or "written_for" in texts else []
    defaults = [option for option in defaults if option not in texts]
    migration.problem = _obstacle(first, facts)
    tried: list[object] = []
    unsteady: set[int | str] | None = None  # known once the original has run twice
    for description, solution, target in _attempts(migration) if first.loaded else ():
        try:
            rewrite = Rewriter(project, facts, first.loaded, solution, target).rewrite(defaults)
        except SourceError as error:
            migration.proof = Proof(str(error))
            migration.setbacks.append(f"{description}: {error}")
            continue
        if rewrite.changes in tried:
            continue
        tried.append(rewrite.changes)
        migration.rewrite = rewrite
        if migration.problem:
            return migration
        say(f"running the edited copy on stock JAX ({description})")
        jitted = [mapped.function for mapped in facts.maps] if target == JIT else []
        second = runner.repeat(first, rewrite.changes, helper=rewrite.module, jitted=jitted)
        _heed_signal(second)
        proof = prove(first, second, unsteady or ())
        if proof.problem:
            say(f"it does not agree: {proof.problem.splitlines()[0]}")
        if proof.problem and not proof.has_crashed and unsteady is None:
            say("running the original again, to see whether it repeats itself")
            _heed_signal(control := runner.repeat(first))
            if (unsteady := unsteady_parts(first, control)) is None:
                migration.problem = _NOT_REPEATABLE
                return migration
            proof = prove(first, second, unsteady)
        migration.proof = proof
        if proof.problem is None:
            return migration
        migration.setbacks.append(f"{description}: {proof.problem}")
    migration.problem = (
        migration.problem or f"the edited program does not agree: {migration.proof.problem}"
    )
    return migration


def _heed_signal(run: Run) -> None:
    if run.stopped_by:
        raise KeyboardInterrupt


def _obstacle(first: Run, facts: Facts) -> str | None:
    """Why the first run can prove nothing."""
    failure = first.failure
    if not facts.maps and not first.calls:
        return f"{failure}, and called no pmapped function" if failure else _NO_MAPS
    if failure:
        return f"{failure}, so functions that it calls later have no plan"
    if not first.is_intact:
        return "some calls could not be watched, as printed above"
    if not first.loaded:
        return (
            "none of the program's code lies in this folder; run the command in the project's own"
        )
    for (_, name), results in first.calls.items():
        if has_only_nan(leaf.elements for result in results for leaf in result.values()):
            return f"all the results of {name} are NaN, which would agree with anything"
    return None


def _attempts(migration: Migration) -> Iterator[tuple[str, Solution | None, str]]:
    """The rewrites to try, from the best to the one that is always right."""
    project, facts, classes = migration.project, migration.facts, migration.classes
    solution = Solution.best(classes, copies_for_all=True)
    own = [plain_jit.own_obstacle(project, solution, mapped) for mapped in facts.maps]
    blockers = (
        f"{x.name} needs it, and all the maps of a program have one target"
        for x, obstacle in zip(facts.maps, own)
        if obstacle
    )
    shared = next(blockers, None) or next(plain_jit.shared_obstacles(project, facts), None)
    if not shared and own:
        yield "plain jit", solution, JIT
        shared = "plain jit was tried and given up"
    migration.against_jit = [obstacle or shared or "" for obstacle in own]
    yield "shard_map", Solution.best(classes), SHARD_MAP
    yield "shard_map, with every value as rows", None, SHARD_MAP
