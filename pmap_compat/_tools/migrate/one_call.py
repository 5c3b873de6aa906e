"""`explain` and `plan_migration`: what `migrate` finds and writes, for a single call."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import linecache
import math
import os
import types
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pmap_compat import _events, _jax
from pmap_compat._equality import odd_row
from pmap_compat._errors import UnsupportedJaxError
from pmap_compat._map.trace import contents
from pmap_compat._map.trace.body import Body
from pmap_compat._observers import Map
from pmap_compat._tools.files import short_path
from pmap_compat._tools.migrate import definition, plans, traced_call
from pmap_compat._tools.migrate.axes import BATCH, REPLICATED
from pmap_compat._tools.migrate.call_roles import CallRoles
from pmap_compat._tools.migrate.facts import Mapped, WholeBatch
from pmap_compat._tools.migrate.helper import JIT, SHARD_MAP
from pmap_compat._tools.migrate.plans import MigrationPlan
from pmap_compat._tools.migrate.project_files import File
from pmap_compat._tools.migrate.proof import has_only_nan
from pmap_compat._tools.migrate.results import MovedCall, on_host, undonated
from pmap_compat._tools.migrate.summary import WHY_JIT, grouped
from pmap_compat._tools.source.reexports import Reexports
from pmap_compat._tools.source.text import SourceError
from pmap_compat._tools.trace.identity import map_of
from pmap_compat._tools.trace.reading import is_key

_ONE_DEVICE = (
    "it ran on one device, where replicated state and a batch look alike. Run it on several, say "
    "with --cpu-devices 8."
)


def explain(f: Any, /, *args: Any, **kwargs: Any) -> str:
    """Write the plain JAX that equals `f` on arguments like these.

    The source is the helper that `pmap-compat migrate --write` adds to a project, and one line
    that uses it. It keeps pmap's leading axis; `plan_migration` writes the form that drops it.
    Nothing is compiled or run.

    Args:
      f: A pmapped function or method, or `jax.jit` of one.
      *args: Arguments of `f`, or `jax.ShapeDtypeStruct`s like them.
      **kwargs: The same for its keyword arguments.

    Returns:
      Source code. For a function `step` it defines `step_sharded`, which takes what `f` takes and
      calls the unmapped `step`. If the mapped callable is anything but a plain named function,
      such as a method, `partial(step, ...)` or `grad(step)`, the source calls it `fun`.

    Raises:
      TypeError: `f` is not pmapped.
      ValueError: The map has no such form: its body calls another pmap, it has more rows than
        devices, or a mesh cannot have its axis name.
      UnsupportedJaxError: JAX is older than 0.8.

    >>> import numpy as np, pmap_compat
    >>> def double(x):
    ...     return 2 * x
    >>> pmap_compat.explain(pmap_compat.pmap(double), np.ones(8)).splitlines()[-1]
    'double_sharded = sharded(double)'
    """
    _, map, args = _resolve(f, args, "explain")
    if obstacle := _obstacle(map, traced_call.traced(map, args, kwargs)[1].body):
        raise ValueError(f"explain: {obstacle}")
    mapped = _mapped(map)
    return definition.with_shard_map(mapped.function, mapped.is_plain, mapped.levels).source


def plan_migration(f: Any, /, *args: Any, **kwargs: Any) -> MigrationPlan:
    """Plan the move of one pmapped function to `jax.jit` or `jax.shard_map`, from one real call.

    It runs `f` once on copies of the arguments, so nothing is donated, and then runs the new source
    on the same values. With several processes, all of them must call it. It sees none of the
    callers; `pmap-compat migrate` plans and proves a whole program.

    Args:
      f: A pmapped function or method, or `jax.jit` of one.
      *args: Real arguments of `f`. A batch whose rows are all equal would pass for replicated.
      **kwargs: The same for its keyword arguments.

    Returns:
      The plan. Print it, or read its `target`, `roles`, `source` and `verified`.

    Raises:
      TypeError: `f` is not pmapped. Whatever the call of `f` raises is passed on.

    >>> import jax, numpy as np, pmap_compat
    >>> def total(w, x):
    ...     return (x @ w).sum()
    >>> x = np.arange(48.0).reshape(8, 2, 3)
    >>> plan = pmap_compat.plan_migration(pmap_compat.pmap(total), np.ones((8, 3)), x)
    >>> plan.target, plan.verified, plan.roles
    ('shard_map', True, {'w': 'replicated', 'x': 'batch', 'result': 'rows'})
    """
    f, map, args = _resolve(f, args, "plan_migration")
    with _events.muted(), jax.transfer_guard("allow"):
        return _Planner(f, map, args, kwargs).plan()


def _resolve(f: Any, args: tuple[Any, ...], caller: str) -> tuple[Any, Map, tuple[Any, ...]]:
    """A pmapped function, its map, and its arguments with a method's `self` among them."""
    if _jax.LEGACY_ENGINE_IS_DEFAULT:
        raise UnsupportedJaxError(
            f"{caller} needs JAX 0.8 or newer, where pmap_compat runs the map; this is JAX "
            f"{jax.__version__}."
        )
    if isinstance(f, types.MethodType):
        f, args = f.__func__, (f.__self__, *args)
    if (map := map_of(f)) is None:
        raise TypeError(
            f"{caller}: `f` must come from pmap_compat.pmap, or from jax.pmap under install(), but "
            f"is {f!r}."
        )
    return f, map, args


def _mapped(map: Map) -> Mapped:
    return Mapped.described(None, traced_call.description(map), os.getcwd())


def _obstacle(map: Map, traced: Body) -> str | None:
    """Why source around the function as it stands cannot do what the map does."""
    if math.prod((traced.axis.size, *traced.axis.nest)) > jax.device_count(traced.axis.platform):
        return (
            "it has more rows than devices, which shard_map alone cannot express. Map over the "
            "devices, and over each device's rows with jax.vmap; then try again."
        )
    for level in traced_call.nest(map):
        name = level.options["axis_name"]
        if not (name is None or (type(name) is str and name.isascii() and name.isprintable())):
            return f"a mesh axis must be named by a plain ASCII string, but axis_name is {name!r}."
        inner = contents.of_body(traced).maps
        if inner and not map_of(level.fun):
            return (
                f"{traced.name} calls the pmapped {inner[0].name} inside its body. Write it as "
                "pmap(pmap(f)), or let `pmap-compat migrate --write` edit both."
            )
        traced = inner[0] if inner else traced
    return None


class _Planner:
    def __init__(self, f: Any, map: Map, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._map, self._mapped = map, _mapped(map)
        self._row, trace = traced_call.traced(map, args, kwargs)
        self._body, self._leaves = trace.body, self._row.arguments.leaves
        copies, named = self._row.arguments.rebuilt(undonated(self._leaves))
        self._result = f(*copies, **named)
        self._signature = traced_call.signature(self._row, trace, self._result)

    def plan(self) -> MigrationPlan:
        problem = _ONE_DEVICE if self._body.axis.size == 1 else _obstacle(self._map, self._body)
        if problem:
            return dataclasses.replace(plans.empty_plan(self._mapped), problem=problem)
        inferred = CallRoles(self._row, self._body, self._signature, self._mapped.spans_processes)
        roles, whole = inferred.roles, inferred.whole_batch
        rewritten = self._without_collectives(whole)
        reason = self._against_jit(roles, whole, rewritten)
        for target in (SHARD_MAP,) if reason else (JIT, SHARD_MAP):
            plan = plans.drafted(self._mapped, self._signature, roles, target, rewritten)
            if (problem := self._failure(plan, roles)) is None or target == SHARD_MAP:
                break
            reason = f"under jit, {problem}"
        places = whole.collectives if target == JIT else []
        drifting = self._names(inferred.drifting)
        warnings = [plans.MISSING_PMEAN.format(drifting)] if drifting else []
        warnings += [plans.WEAK_SUM] if self._signature.has_weak_reduction else []
        return dataclasses.replace(
            plan,
            reasons=[reason or WHY_JIT],
            collectives=[f"{_short(x)}:{n}: {linecache.getline(x, n).strip()}" for x, n in places],
            warnings=warnings,
            verified=problem is None,
            calls=1,
            problem=problem and f"on call 1, {problem}.",
        )

    def _names(self, inputs: Container[int]) -> str:
        leaves = enumerate(self._signature.inputs)
        labels = {leaf.name(self._mapped.parameters, True): i in inputs for i, leaf in leaves}
        return ", ".join(name for name, is_among in grouped(labels).items() if is_among)

    def _without_collectives(self, whole: WholeBatch) -> str | None:
        code = getattr(self._map.fun, "__code__", None)
        files = {file for file, _ in whole.collectives}
        if not (code and self._mapped.is_plain and files == {code.co_filename}):
            return None
        # The lines are decoded already, so an encoding that they declare no longer holds.
        lines = linecache.getlines(code.co_filename)
        text = "".join([*(x.replace("coding", "coded") for x in lines[:2]), *lines[2:]])
        with contextlib.suppress(SourceError):
            file = File(Path(code.co_filename), code.co_filename, text.encode(), Reexports())
            places = [line for _, line in whole.collectives]
            return definition.without_collectives(file, code.co_firstlineno, places)
        return None

    def _against_jit(
        self, roles: list[str], whole: WholeBatch, rewritten: str | None
    ) -> str | None:
        with_axis = {i for i, role in enumerate(roles) if role not in (REPLICATED, BATCH)}
        if names := self._names(with_axis):
            return f"its argument {names} keeps its leading axis"
        if whole.obstacle:
            return whole.obstacle.replace(os.getcwd() + os.sep, "")
        if with_axis or len(self._mapped.levels) > 1 or "devices" in self._mapped.levels[0]:
            return "its map lays the values out in a way of its own"
        if whole.collectives and not rewritten:
            return "its collectives can be taken out only by `pmap-compat migrate --write`"
        return None

    def _failure(self, plan: MigrationPlan, roles: list[str]) -> str | None:
        """Run the plan's source on the call's values, and hold its results against the map's."""
        try:
            problem = self._difference(self._moved_call(plan, roles), roles[len(self._leaves) :])
        except Exception as error:
            message = str(error).strip().partition("\n")[0][:300]
            problem = f"it raised {type(error).__name__}: {message}"
        if self._mapped.spans_processes:
            problems = multihost_utils.process_allgather(np.array(bool(problem)))
            return (problem or "its results differ in another process") if problems.any() else None
        return problem

    def _moved_call(self, plan: MigrationPlan, roles: list[str]) -> MovedCall:
        fun = traced_call.nest(self._map)[-1].fun
        namespace = dict(getattr(fun, "__globals__", {}))
        namespace |= dict.fromkeys(("fun", self._mapped.function.rpartition(".")[2]), fun)
        with contextlib.suppress(TypeError, ValueError):  # no function, or a cell that is empty
            namespace |= inspect.getclosurevars(fun).nonlocals
        exec(compile(plan.source, "<migration plan>", "exec"), namespace)
        leaves = []
        for value, leaf, role in zip(self._leaves, self._signature.inputs, roles):
            value = _in_role(value, role) if leaf.axis == 0 else value
            if plan.target == JIT:
                value = namespace["shard" if role == BATCH else "replicate"](value)
            leaves.append(value)
        moved = namespace[plan.defines or ""]
        map = dataclasses.replace(self._map, fun=moved)
        return MovedCall(map, moved, self._row.arguments.rebuilt(leaves))

    def _difference(self, call: MovedCall, roles: list[str]) -> str | None:
        args, kwargs = undonated(call.arguments)
        result = call.proceed(*args, **kwargs)
        if jax.tree.structure(result) != jax.tree.structure(self._result):
            return "the result has another structure"
        outputs, values, expected = self._signature.outputs, on_host(result), []
        names = ["".join(leaf.name([], False)) for leaf in outputs]
        for i, ((dtype, old), (new_dtype, new)) in enumerate(zip(on_host(self._result), values)):
            if roles[i] == REPLICATED and outputs[i].axis == 0:
                if odd_row(old):
                    return f"{names[i]} lost its axis, but its rows differ"
                old = old[0, ...]
            if (dtype, old.size) != (new_dtype, new.size):
                return f"{names[i]} is {new_dtype}{list(new.shape)}"
            expected.append(old.reshape(new.shape))
        for name, verdict in zip(names, call.judge(values, expected)):
            if verdict.difference:
                return f"{name} differs: {verdict.difference}"
        if has_only_nan(expected):
            return "all its results are NaN, which would agree with anything"
        return None


def _in_role(rows: Any, role: str) -> Any:
    """This process's part of the value that the moved function takes."""
    rows = rows if is_key(rows) else np.asarray(undonated(rows))
    if role == BATCH:
        return rows.reshape(-1, *rows.shape[2:])
    return rows[0] if role == REPLICATED else rows


def _short(file: str) -> str:
    return short_path(file, os.getcwd())
