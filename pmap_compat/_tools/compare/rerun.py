"""Call a function again, beside the program, on recorded inputs and on nudged ones.

A late call is judged on the inputs that it had in the baseline, so that drift does not count. Large
inputs are not stored: both runs then call the function on their stand-ins (see `packing.unpack`).
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from pmap_compat import _events
from pmap_compat._observers import Map, repeatable
from pmap_compat._roles import inferred
from pmap_compat._tools.compare import comparator, old_kernels
from pmap_compat._tools.compare.alignment import patterns_for
from pmap_compat._tools.compare.capture import argument_leaves, walk
from pmap_compat._tools.compare.model import (
    Exchange,
    Node,
    Nodes,
    Noise,
    Repeat,
    SampledCall,
    Terms,
)
from pmap_compat._tools.compare.nodes import are_identical, differences, state_of
from pmap_compat._tools.compare.noise import Differs, Trials, Values, unmeasurable
from pmap_compat._tools.compare.packing import unpack
from pmap_compat._tools.trace.reading import is_key, shape_of

_CLUSTER_TRIALS = 6


class CannotRerun(Exception):
    """Why a function cannot be called again. The text follows "because"."""


class _Dataflow(NamedTuple):
    jaxpr: Any
    inputs: list[str]  # the path of each
    results: list[str]


class _Traits(NamedTuple):
    """What the trace of a function says about calling it again."""

    prints: bool  # has debugging callbacks, which JAX itself is free to repeat
    has_other_effects: bool
    has_while_loop: bool
    narrowest: str  # the floating-point type with the least precision that it computes in


class _Pattern:
    """The arguments of a call, as a pattern for others. Its arrays may since have been donated."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.leaves = argument_leaves(args, kwargs)
        self._structure = jax.tree.structure((args, kwargs))

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for calls that most likely share a trace."""
        return tuple(
            x if isinstance(x, (bool, str)) else getattr(x, "shape", None)
            for x in self.leaves.values()
        )

    def with_leaves(self, leaves: Mapping[str, Any]) -> tuple[Any, Any]:
        return self._structure.unflatten(leaves.get(path, x) for path, x in self.leaves.items())

    def with_values(self, nodes: Nodes, kept: Values) -> tuple[Any, Any]:
        """A leaf for which there is no value that fits stays as it is."""
        leaves = {}
        with _aside():
            for node in nodes:
                if node.array and node.path in self.leaves:
                    rows = kept[node.path] if node.path in kept else unpack(node.array)
                    leaves[node.path] = _like(self.leaves[node.path], node.kind, rows)
        return self.with_leaves(leaves)


def replayed(args: Any, kwargs: Any, recorded: Nodes) -> tuple[Any, Any]:
    """`(args, kwargs)` with the recorded values of all the arrays that were stored whole."""
    whole = tuple(node for node in recorded if node.array and not node.array.summary)
    return _Pattern(args, kwargs).with_values(whole, {})


_known_traits: weakref.WeakKeyDictionary[Map, dict[Any, _Traits]] = weakref.WeakKeyDictionary()


def _dataflow_of(proceed: Callable[..., Any], pattern: _Pattern) -> _Dataflow:
    # Only the types of the arrays are read, which a donated one still has.
    arrays, results = _arrays(pattern.leaves), {}

    def call(values: list[Any]) -> list[Any]:
        args, kwargs = pattern.with_leaves(dict(zip(arrays, values, strict=True)))
        results.update(_arrays({path: x for path, x, _ in walk(proceed(*args, **kwargs), "out")}))
        return list(results.values())

    with _aside():
        jaxpr = jax.make_jaxpr(call)(list(arrays.values()))
    return _Dataflow(jaxpr, list(arrays), list(results))


def _arrays(leaves: Mapping[str, Any]) -> dict[str, Any]:
    return {path: x for path, x in leaves.items() if isinstance(x, (jax.Array, np.ndarray))}


def _traits_of(jaxpr: Any) -> _Traits:
    effects = {type(effect).__name__ for effect in jaxpr.effects} - {"NamedAxisEffect"}
    debugging = {name for name in effects if "Debug" in name}
    equations = list(_equations(jaxpr))
    dtypes = {str(getattr(var.aval, "dtype", "")) for eqn in equations for var in eqn.outvars}
    return _Traits(
        bool(debugging),
        effects != debugging,
        any(equation.primitive.name == "while" for equation in equations),
        max(dtypes, key=comparator.epsilon, default=""),
    )


class Rerunner:
    """Repeats one call of the program."""

    def __init__(
        self,
        map: Map,
        proceed: Callable[..., Any],
        arguments: tuple[Any, Any],
        read: Callable[[Any, Nodes], Nodes],
        in_lockstep: bool,
        recorded_narrowest: str | None = None,
    ) -> None:
        """`read` captures a result in the form of some nodes.

        The processes of a cluster repeat a call only if they are `in_lockstep`. Each then repeats
        it equally often, whatever it finds, or their collectives would hang.
        """
        self._map, self._proceed, self._read, self._in_lockstep = map, proceed, read, in_lockstep
        self._pattern, self._recorded_narrowest = _Pattern(*arguments), recorded_narrowest
        self._needs: dict[str, frozenset[str]] = {}

    @functools.cached_property
    def _dataflow(self) -> _Dataflow:
        return _dataflow_of(repeatable(self._proceed), self._pattern)

    @functools.cached_property
    def _traits(self) -> _Traits:
        known, signature = _known_traits.setdefault(self._map, {}), self._pattern.signature
        if signature not in known:
            known[signature] = _traits_of(self._dataflow.jaxpr)
        return known[signature]

    def needs(self, result: str) -> frozenset[str]:
        """The inputs that a result is computed from."""
        if result not in self._needs:
            jaxpr, inputs, results = self._dataflow
            _, used = dce_jaxpr(jaxpr.jaxpr, [path == result for path in results])
            self._needs[result] = frozenset(itertools.compress(inputs, used))
        return self._needs[result]

    @property
    def narrowest(self) -> str:
        """The type whose rounding is excused. Precision lost since the recording is a change."""
        own = self._traits.narrowest
        return min(own, self._recorded_narrowest or own, key=comparator.epsilon)

    @property
    def _obstacle(self) -> str | None:
        if jax.process_count() > 1 and not self._in_lockstep:
            return "the other processes of the cluster might not repeat the call"
        if self._traits.has_other_effects:
            return "it has side effects, such as an io_callback"
        return None

    def on_stand_ins(self, inputs: Nodes, outputs: Nodes) -> Exchange:
        """For a baseline. Recording must not show, so even a function that prints is refused."""
        if self._obstacle or self._traits.prints:
            raise CannotRerun(self._obstacle or "it has callbacks")
        if self._traits.has_while_loop and any(
            node.array and node.array.summary for node in inputs
        ):
            raise CannotRerun("its while loop might never end on stand-ins")
        exchange = Exchange(inputs, self._run(inputs, outputs, {}))
        if _count_nans(exchange.outputs) > _count_nans(outputs):
            raise CannotRerun("it gives NaN for stand-ins")
        return exchange

    def check(
        self,
        position: int,
        recorded: SampledCall,
        live: SampledCall,
        kept: Values,
        terms: Terms,
        has_failed: bool,
    ) -> Repeat:
        """What the function returns for the inputs of `recorded`, with the noise if that differs.

        `kept` has the live inputs that are too large for the baseline. For a function that
        `has_failed` already, the verdict stands, and a rough measure of the noise will do.
        """
        in_lockstep, tolerance = self._in_lockstep, terms.tolerance

        def is_ignored(path: str) -> bool:
            return bool(patterns_for(live.function, path, terms.ignore))

        def unless_ignored(nodes: Nodes) -> Nodes:
            """An ignored argument is meant to differ, so it keeps the value that it has today."""
            return tuple(node for node in nodes if not is_ignored(node.path))

        is_same = are_identical(unless_ignored(recorded.inputs), unless_ignored(live.inputs))
        is_same = is_same and not in_lockstep
        reference: SampledCall | Exchange | None = recorded
        if not is_same and not recorded.has_whole_inputs:
            reference, kept = recorded.stand_ins, {}
        if reference is None:
            raise CannotRerun("the baseline does not hold its large or donated inputs")
        inputs = unless_ignored(reference.inputs)
        inputs += tuple(node for node in live.inputs if is_ignored(node.path))
        expected, state = reference.outputs, state_of(inputs, reference.outputs)
        outputs = live.outputs if is_same else self._run(inputs, expected, kept)

        def wrong(noise: Mapping[str, Noise]) -> Iterator[str]:
            found = differences(expected, outputs, tolerance, state, noise)
            return (x.path for x in found if x.kind == "values" and not is_ignored(x.path))

        def differs(noise: Mapping[str, Noise]) -> bool:
            return any(wrong(noise))

        noise: dict[str, Noise] = {}
        is_different = differs(noise)
        if (is_different or in_lockstep) and tolerance.atol is None and not self._obstacle:
            trials = self.trials(Exchange(inputs, outputs), state, kept)
            if in_lockstep:
                noise = trials.noise(_CLUSTER_TRIALS, lambda _: True)
            else:
                noise = trials.noise(2 if has_failed else comparator.TRIALS, differs)
                if not has_failed and differs(noise):
                    noise = self._widened(trials, noise, differs)
            noise |= unmeasurable(trials.call, list(wrong(noise)), self.needs)
            is_different = differs(noise)
        return Repeat(position, reference is not recorded, outputs, noise, is_different)

    def trials(self, call: Exchange, state: Mapping[str, Node], kept: Values) -> Trials:
        return Trials(self._run, call, state, kept, self.narrowest)

    def _widened(
        self, trials: Trials, noise: dict[str, Noise], differs: Differs
    ) -> dict[str, Noise]:
        if comparator.epsilon(self.narrowest) > comparator.epsilon("float32"):
            return noise  # One such unit covers any long sum.
        if old_kernels.are_available():
            # That puts the call inside `jit`, where not every call can stand.
            with contextlib.suppress(Exception):
                return trials.widened(noise, differs, functools.partial(self._run, old=True))
        return trials.widened(noise, differs, None)

    def _run(self, inputs: Nodes, like: Nodes, kept: Values, old: bool = False) -> Nodes:
        if self._obstacle:
            raise CannotRerun(self._obstacle)
        args, kwargs = self._pattern.with_values(inputs, kept)
        proceed = self._proceed
        if old:
            proceed = functools.partial(old_kernels.call, repeatable(proceed))
        with _aside():
            result = proceed(*args, **kwargs)
        del args, kwargs
        return self._read(result, like)


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    with _events.muted(), jax.transfer_guard("allow"):
        yield


def _equations(holder: Any) -> Iterator[Any]:
    """Those of every jaxpr in a parameter of an equation, at any depth."""
    if isinstance(holder, (tuple, list)):
        for item in holder:
            yield from _equations(item)
    elif hasattr(holder, "eqns"):
        for equation in holder.eqns:
            yield equation
            yield from _equations(list(equation.params.values()))
    elif hasattr(holder, "jaxpr"):
        yield from _equations(holder.jaxpr)


def _count_nans(nodes: Nodes) -> int:
    stored = (np.frombuffer(node.array.data, node.array.storage) for node in nodes if node.array)
    return sum(bool((values != values).any()) for values in stored)


def _like(leaf: Any, dtype: str, rows: np.ndarray) -> Any:
    """`rows` as a value that can take the place of `leaf`, with no new trace or compilation."""
    values = inferred.from_rows(rows, shape_of(leaf))
    if values is None or (isinstance(leaf, jax.Array) and str(leaf.dtype) != dtype):
        return leaf
    if isinstance(leaf, (bool, int, float, complex)):
        # It may be static, and was stored with less precision than Python has.
        is_same = np.asarray(leaf).astype(values.dtype) == values
        return leaf if is_same else values.item()
    if isinstance(leaf, (np.ndarray, np.generic)):
        return values.astype(leaf.dtype)[()] if values.shape == leaf.shape else leaf
    if not isinstance(leaf, jax.Array):
        return leaf
    if is_key(leaf):
        words = jax.device_put(values)
        return _placed(leaf, jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf)))
    values = values.astype(leaf.dtype, copy=False)
    if values.shape != leaf.shape:  # this process's rows
        return jax.make_array_from_process_local_data(leaf.sharding, values, leaf.shape)
    if leaf.weak_type:  # NumPy cannot carry that, and it decides other dtypes.
        return _placed(leaf, jnp.full(leaf.shape, values.dtype.type(0).item()).at[...].set(values))
    if not _has_a_place(leaf):
        return jax.device_put(values.copy())
    # A copy for each device, which the function may donate.
    return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda i: values[i].copy())


def _placed(leaf: jax.Array, array: jax.Array) -> jax.Array:
    return jax.device_put(array, leaf.sharding) if _has_a_place(leaf) else array


def _has_a_place(leaf: jax.Array) -> bool:
    sharding = getattr(leaf, "sharding", None)  # which a key around NumPy data lacks
    return sharding is not None and (len(sharding.device_set) > 1 or leaf.committed)
