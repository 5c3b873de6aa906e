"""The plan for one map, renewed with each call that is added to it."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import math
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from typing import Any

import jax

from pmap_compat import _events
from pmap_compat._observers import Map
from pmap_compat._roles.trees import STATIC
from pmap_compat._tools.files import short_path
from pmap_compat._tools.migrate import call_sites, remarks, samples
from pmap_compat._tools.migrate.explain.outline import TOO_MANY_ROWS
from pmap_compat._tools.migrate.explain.survey import NoPlainForm, split_arguments, survey
from pmap_compat._tools.migrate.identifiers import choose
from pmap_compat._tools.migrate.plan import MigrationPlan
from pmap_compat._tools.migrate.roles import Inference, Roles
from pmap_compat._tools.migrate.source import RESERVED, Source, Writer
from pmap_compat._tools.migrate.values import Value, signature
from pmap_compat._tools.migrate.verify import Failure, Verifier
from pmap_compat._tools.trace.identity import identify

_PLUMBING = sysconfig.get_path("stdlib"), "<frozen", os.path.dirname(_events.__file__) + os.sep
_ONE_DEVICE = (
    "it ran on one device, where replicated state and a batch look alike. Run it on several, "
    "say with --cpu-devices 8."
)


def plan_one_call(f: Any, map: Map, args: tuple[Any, ...], kwargs: dict[str, Any]) -> MigrationPlan:
    dynamic, statics = split_arguments(map, args, kwargs)
    copies, kwargs = jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, dynamic)
    planner = Planner(map, os.getcwd())
    planner.watch(f, tuple(statics.get(i, arg) for i, arg in enumerate(copies)), kwargs)
    return planner.plan


def empty_plan(map: Map, directory: str, problem: str | None = None) -> MigrationPlan:
    name, file, line = identify(map.fun)
    mapped_at = f"{short_path(map.site[0], directory)}:{map.site[1]}"
    return MigrationPlan(name, short_path(file, directory), line, mapped_at, problem=problem)


class Planner:
    """For calls whose arguments have one structure, the same shapes and equal static values."""

    def __init__(self, map: Map, directory: str) -> None:
        self._map, self._directory = map, directory
        self._samples: list[samples.Sample] = []
        self._verifiers: dict[Any, Verifier] = {}
        self.plan = empty_plan(map, directory)
        self.has_given_up = False

    def watch(self, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make the call, and take it into the plan. No failure of ours reaches the program."""
        inputs = []
        with self._attempt():
            if not self._samples:
                self._start(args, kwargs)
            leaves = jax.tree.leaves(split_arguments(self._map, args, kwargs)[0])
            inputs = samples.read(leaves, self._survey.inputs, self._survey)  # It may donate them.
        result = proceed(*args, **kwargs)
        if not self.has_given_up:
            with self._attempt():
                outputs = samples.read(jax.tree.leaves(result), self._survey.outputs, self._survey)
                self._samples.append(samples.Sample(inputs, outputs))
                self.plan = self._planned()
        return result

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            with _events.muted(), jax.transfer_guard("allow"):
                yield
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            if not isinstance(error, NoPlainForm):
                cause = f"it could not be analysed: {type(error).__name__}: {cause}"
            self.plan, self.has_given_up = empty_plan(self._map, self._directory, cause), True

    def _start(self, args: Any, kwargs: Any) -> None:
        self._survey = survey(self._map, args, kwargs)
        if math.prod(self._survey.sizes) == 1:
            raise NoPlainForm(_ONE_DEVICE)
        self._names = choose(self._survey, RESERVED)
        self._signature = signature(self._survey, self._names, args, kwargs)
        self._inference = Inference(self._survey, self._signature)
        self._stack = list(_user_stack(identify(self._map.fun).file))

    def _planned(self) -> MigrationPlan:
        facts = self._survey, self._signature
        roles = self._inference.roles(self._samples)
        reasons = list(remarks.obstacles_to_jit(*facts, roles, self._directory))
        warnings = list(remarks.warnings(*facts, roles, self._samples))
        if not reasons:
            for source in self._writer(roles).for_jit():
                if (failure := self._failure(roles, source)) is None:
                    reasons = ["the body gives the same answers on the whole batch"]
                    return self._finished("jit", reasons, warnings, roles, source, None)
                if failure.ran:
                    break
            assert failure is not None
            reasons = [failure.cause]
        if self._survey.is_oversubscribed:
            raise NoPlainForm(f"jit will not do, because {'; '.join(reasons)}. And {TOO_MANY_ROWS}")
        as_rows: set[int] = set()
        while more := self._inexpressible(roles) - as_rows:
            as_rows |= more
            roles = self._inference.roles(self._samples, as_rows)
        if self._inexpressible(roles):
            raise NoPlainForm(remarks.about_containers(self._signature, as_rows))
        if as_rows:
            warnings.append(remarks.about_containers(self._signature, as_rows))
        source = self._writer(roles).for_shard_map()
        return self._finished(
            "shard_map", reasons, warnings, roles, source, self._failure(roles, source)
        )

    def _writer(self, roles: Roles) -> Writer:
        return Writer(self._survey, self._names, self._signature, roles)

    def _inexpressible(self, roles: Roles) -> set[int]:
        find = self._writer(roles).expressions.inexpressible
        return {i for value in self._signature.values for part in find(value) for i in part.leaves}

    def _failure(self, roles: Roles, source: Source) -> Failure | None:
        if (key := (source, *roles.forms)) not in self._verifiers:
            callee = self._names.callee
            self._verifiers[key] = Verifier(self._survey, callee, self._signature, roles, source)
        return self._verifiers[key].failure(self._samples)

    def _finished(
        self,
        target: str,
        reasons: list[str],
        warnings: list[str],
        roles: Roles,
        source: Source,
        failure: Failure | None,
    ) -> MigrationPlan:
        def role(i: int) -> str:
            return roles.forms[i].role

        def within(values: list[Value]) -> list[set[str]]:
            return [set(map(role, value.leaves)) for value in values]

        arguments, statics, _, result = self._signature
        by_path: dict[str, str] = {}
        for position, value in enumerate([*arguments, result]):
            parts = [(value, STATIC)] if position in statics else value.uniform_parts(role)
            by_path |= {part.path: name for part, name in parts}
        results = result.children if result.kind is tuple else [result]
        spans = self._survey.spans_processes
        files = identify(self._map.fun).file, self._map.site[0]
        homes = [file for file in files if _is_the_users(file)]
        sites = call_sites.changes(self._stack, homes, within(arguments), within(results), spans)
        collectives = dict.fromkeys((file, line) for _, file, line in self._survey.collectives)
        return dataclasses.replace(
            empty_plan(self._map, self._directory, failure and f"{failure.text}."),
            target=target,
            reasons=reasons,
            roles=by_path,
            collectives=[self._quoted(*place) for place in collectives if target == "jit"],
            source=source.text,
            defines=source.defines,
            adapter=self._writer(roles).adapter(source, target),
            call_sites=[f"{self._quoted(*place)}  -> {advice}" for place, advice in sites],
            warnings=warnings,
            verified=failure is None,
            calls=len(self._samples),
        )

    def _quoted(self, file: str, line: int) -> str:
        return (
            f"{short_path(file, self._directory)}:{line}: {linecache.getline(file, line).strip()}"
        )


def _user_stack(definition: str) -> Iterator[call_sites.Place]:
    """The line that made the call, and its callers; of installed packages, only the function's."""
    home = _events.dependency(definition)
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        file = frame.f_code.co_filename
        package = _events.dependency(file)
        is_own_library = package is not None and package == home and package != "jax"
        if is_own_library or _is_the_users(file):
            yield file, frame.f_lineno


def _is_the_users(file: str) -> bool:
    return _events.dependency(file) is None and not file.startswith(_PLUMBING)
