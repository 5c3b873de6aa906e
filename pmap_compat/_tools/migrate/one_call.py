"""`explain` and `plan_migration`: what `migrate` finds and writes, for a single call."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import linecache
import math
import os
import types
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pmap_compat import _events, _jax
from pmap_compat._errors import UnsupportedJaxError
from pmap_compat._map.trace import contents
from pmap_compat._map.trace.body import Body
from pmap_compat._observers import Map
from pmap_compat._tools.compare.comparator import unequal_row
from pmap_compat._tools.files import short_path
from pmap_compat._tools.migrate import axes, definition, plans, traced_call, whole_batch
from pmap_compat._tools.migrate.axes import BATCH, REPLICATED, ROWS
from pmap_compat._tools.migrate.facts import Mapped, WholeBatch
from pmap_compat._tools.migrate.helper import JIT, SHARD_MAP
from pmap_compat._tools.migrate.plan import MigrationPlan
from pmap_compat._tools.migrate.project_files import File
from pmap_compat._tools.migrate.proof import difference
from pmap_compat._tools.migrate.summary import WHY_JIT, grouped
from pmap_compat._tools.source.errors import SourceError
from pmap_compat._tools.source.reexports import Reexports
from pmap_compat._tools.trace.identity import map_of
from pmap_compat._tools.trace.reading import is_key, to_host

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
        args, kwargs = self._row.arguments.rebuilt([_copy(x) for x in self._leaves])  # type: ignore[assignment]
        self._result = f(*args, **kwargs)
        self._signature = traced_call.signature(self._row, trace, self._result)

    def plan(self) -> MigrationPlan:
        problem = _ONE_DEVICE if self._body.axis.size == 1 else _obstacle(self._map, self._body)
        if problem:
            return dataclasses.replace(plans.empty_plan(self._mapped), problem=problem)
        roles, whole, warnings = self._roles()
        rewritten = self._without_collectives(whole)
        reason = self._against_jit(roles, whole, rewritten)
        for target in (SHARD_MAP,) if reason else (JIT, SHARD_MAP):
            plan = plans.drafted(self._mapped, self._signature, roles, target, rewritten)
            if (problem := self._failure(plan, roles)) is None or target == SHARD_MAP:
                break
            reason = f"under jit, {problem}"
        places = whole.collectives if target == JIT else []
        return dataclasses.replace(
            plan,
            reasons=[reason or WHY_JIT],
            collectives=[f"{_short(x)}:{n}: {linecache.getline(x, n).strip()}" for x, n in places],
            warnings=warnings + [plans.WEAK_SUM] * self._signature.has_weak_reduction,
            verified=problem is None,
            calls=1,
            problem=problem and f"on call 1, {problem}.",
        )

    def _roles(self) -> tuple[list[str], WholeBatch, list[str]]:
        signature, avals = self._signature, self._body.jaxpr.in_avals
        differing = {
            i for i, x in enumerate(signature.inputs) if x.axis is not None and self._differs(i)
        }
        differing |= {
            i for i, x in enumerate(signature.inputs) if x.axis or (x.path[0] and x.axis == 0)
        }
        given, state = set(differing), dict(self._state(differing))

        def varies(output: int) -> bool:
            return any(i < 0 or i in differing for i in signature.sources[output])

        while drifting := {i for i, j in state.items() if varies(j)} - differing:
            differing |= drifting
        batch, jaxpr = self._batch({i for i in given - state.keys() if not _is_one_key(avals[i])})
        differing |= set(batch)
        roles = [
            axes.of_axis(x.axis)
            if x.axis != 0
            else BATCH
            if i in batch
            else ROWS
            if i in differing
            else REPLICATED
            for i, x in enumerate(signature.inputs)
        ]
        for j, (leaf, aval) in enumerate(zip(signature.outputs, self._body.jaxpr.out_avals)):
            grown = aval.shape and (aval.shape[0] * self._body.axis.size, *aval.shape[1:])
            is_batch = jaxpr and grown and jaxpr.out_avals[j].shape == grown
            is_own = varies(j) or signature.has_inner_maps
            role = BATCH if is_batch else ROWS if is_own else REPLICATED
            roles.append(role if leaf.axis == 0 else axes.of_axis(leaf.axis))
        names = self._names(lambda i: i in state and i in differing - given)
        return (
            roles,
            whole_batch.judge(self._body, batch, jaxpr),
            [plans.MISSING_PMEAN.format(names)] * bool(names),
        )

    def _batch(self, able: set[int]) -> tuple[list[int], Any]:
        """All of `able`, or all but one argument, which may hold each device's statistics."""
        inputs = self._signature.inputs
        able = {i for i in able if not inputs[i].path[0] and not self._signature.has_inner_maps}
        for left_out in (None, *sorted({inputs[i].path[1] for i in able}, key=str)):
            trial = {i for i in able if inputs[i].path[1] != left_out}
            if (found := whole_batch.find_batch(self._row, self._body, trial))[0]:
                return found
        return [], None

    def _names(self, label: Any) -> str:
        leaves = enumerate(self._signature.inputs)
        labels = {leaf.name(self._mapped.parameters, True): label(i) for i, leaf in leaves}
        return ", ".join(name for name, holds in grouped(labels).items() if holds)

    def _differs(self, i: int) -> bool:
        if self._signature.has_inner_maps:  # A role speaks of one axis.
            return True
        _, rows = to_host(self._leaves[i]) or ("", np.zeros(1))
        mine = np.array([bool(unequal_row(rows)), zlib.crc32(rows[:1].tobytes())], np.uint32)
        every = (
            multihost_utils.process_allgather(mine) if self._mapped.spans_processes else mine[None]
        )
        return bool(every[:, 0].any() or (every != every[0]).any())

    def _state(self, differing: set[int]) -> Iterator[tuple[int, int]]:
        """Pairs of an input and the output that is its next value, as far as one call can show.

        State looks like a part of the result, and is donated or comes back partly replicated.
        """
        signature, jaxpr = self._signature, self._body.jaxpr
        arguments = axes.parts(
            {x.path[1:]: i for i, x in enumerate(signature.inputs) if not x.path[0]}
        )
        whole = {leaf.path: j for j, leaf in enumerate(signature.outputs)}
        results = [whole, *(axes.parts(whole).values() if () not in whole else ())]
        for position, own in arguments.items():
            types = [(path, jaxpr.in_avals[i].shape) for path, i in own.items()]
            for part in results:
                if types == [(path, jaxpr.out_avals[j].shape) for path, j in part.items()]:
                    pairs = list(zip(own.values(), part.values()))
                    equal = [j for i, j in pairs if i not in differing]
                    stays = any(
                        differing.union([-1]).isdisjoint(signature.sources[j]) for j in equal
                    )
                    if stays or (equal and position in signature.donated):
                        yield from pairs
                        break

    def _without_collectives(self, whole: WholeBatch) -> str | None:
        code = getattr(self._map.fun, "__code__", None)
        if (
            not code
            or not self._mapped.is_plain
            or {x for x, _ in whole.collectives} != {code.co_filename}
        ):
            return None
        with contextlib.suppress(SourceError):
            data = "".join(linecache.getlines(code.co_filename))
            data = (
                data.replace("coding", "coded", 1)
                if "coding" in "".join(data.split("\n")[:2])
                else data
            )
            file = File(Path(code.co_filename), code.co_filename, data.encode(), Reexports())
            return definition.without_collectives(
                file, code.co_firstlineno, [n for _, n in whole.collectives]
            )
        return None

    def _against_jit(
        self, roles: list[str], whole: WholeBatch, rewritten: str | None
    ) -> str | None:
        if names := self._names(lambda i: roles[i] not in (REPLICATED, BATCH)):
            return f"its argument {names} keeps its leading axis"
        if whole.obstacle:
            return whole.obstacle.replace(os.getcwd() + os.sep, "")
        if (
            set(roles) - {REPLICATED, BATCH}
            or len(self._mapped.levels) > 1
            or "devices" in self._mapped.levels[0]
        ):
            return "its map lays the values out in a way of its own"
        if whole.collectives and not rewritten:
            return "its collectives can be taken out only by `pmap-compat migrate --write`"
        return None

    def _failure(self, plan: MigrationPlan, roles: list[str]) -> str | None:
        """Run the plan's source on the call's values, and hold its results against the map's."""
        fun = traced_call.nest(self._map)[-1].fun
        namespace = {
            **getattr(fun, "__globals__", {}),
            "fun": fun,
            self._mapped.function.rpartition(".")[2]: fun,
        }
        with contextlib.suppress(TypeError, ValueError):  # no function, or a cell that is empty
            namespace |= inspect.getclosurevars(fun).nonlocals
        leaves = [
            _moved(_copy(x), role) if leaf.axis == 0 else _copy(x)
            for x, leaf, role in zip(self._leaves, self._signature.inputs, roles)
        ]
        try:
            exec(compile(plan.source, "<migration plan>", "exec"), namespace)
            if plan.target == JIT:
                leaves = [
                    namespace["shard" if role == BATCH else "replicate"](x)
                    for x, role in zip(leaves, roles)
                ]
            args, kwargs = self._row.arguments.rebuilt(leaves)
            result = namespace[plan.defines or ""](*args, **kwargs)
            problem = self._difference(result, roles[len(leaves) :])
        except Exception as error:
            message = str(error).strip().partition("\n")[0][:300]
            problem = f"it raised {type(error).__name__}: {message}"
        if (
            self._mapped.spans_processes
            and multihost_utils.process_allgather(np.array(bool(problem))).any()
        ):
            return problem or "its results differ in another process"
        return problem

    def _difference(self, result: Any, roles: list[str]) -> str | None:
        if jax.tree.structure(result) != jax.tree.structure(self._result):
            return "the result has another structure"
        pairs = zip(*(map(to_host, jax.tree.leaves(x)) for x in (self._result, result)))
        floats = []
        for leaf, role, (old, new) in zip(self._signature.outputs, roles, pairs):
            assert old and new
            name, rows = "".join(leaf.name([], False)), old[1]
            copies = len(rows) if role == REPLICATED and leaf.axis == 0 else 1
            if old[0] != new[0] or rows.size != copies * new[1].size:
                return f"{name} is {new[0]}{list(new[1].shape)}"
            if found := difference(
                rows, np.tile(new[1].ravel(), copies).reshape(rows.shape), old[0]
            ):
                return f"{name} differs: {found}"
            floats += [rows] * (rows.dtype.kind in "fc" and rows.size > 0)
        is_void = floats and all(np.isnan(x).all() for x in floats)
        return "all its results are NaN, which would agree with anything" if is_void else None


def _copy(x: Any) -> Any:
    return x.copy() if isinstance(x, jax.Array) else x


def _moved(rows: Any, role: str) -> Any:
    """This process's part of the value that the moved function takes."""
    rows = rows if is_key(rows) else np.asarray(rows)
    return (
        rows[0]
        if role == REPLICATED
        else rows.reshape(-1, *rows.shape[2:])
        if role == BATCH
        else rows
    )


def _is_one_key(aval: Any) -> bool:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return not aval.shape
    return aval.dtype == np.uint32 and aval.shape in ((2,), (4,))


def _short(file: str) -> str:
    return short_path(file, os.getcwd())
