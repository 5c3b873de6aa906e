"""Ahead-of-time stages: JAX's own for the `jit(shard_map)` program, in the caller's terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from pmap_compat import _events, _observers
from pmap_compat._arrays.layout import abstract_row_mesh
from pmap_compat._arrays.leaves import is_traced
from pmap_compat._arrays.transfer import place
from pmap_compat._errors import DeviceCountError, describe
from pmap_compat._jax import dispatch, screening, tracing
from pmap_compat._map import devices, spread
from pmap_compat._map.arguments import Arguments
from pmap_compat._map.options import Options
from pmap_compat._map.program import Program, stage, stage_on_devices
from pmap_compat._map.trace import Trace


class _Signature:
    """What the stages of one function and one set of argument types share."""

    def __init__(self, map: Any, options: Options, arguments: Arguments, trace: Trace) -> None:
        args, kwargs = arguments.tree
        dynamic = tuple(arg for i, arg in enumerate(args) if i not in arguments.statics)
        self.map, self.fun, self.options, self.trace = map, map.fun, options, trace
        self.statics = arguments.statics
        self.structure = jax.tree_util.tree_structure((dynamic, kwargs))
        self.positional = len(dynamic)

    def leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The checked leaves of a call, which may leave out the static arguments or repeat them."""
        full = list(args)
        if len(args) != self.positional + len(self.statics):
            for position, value in self.statics.items():
                full.insert(position, value)
        name = self.trace.body.name
        dynamic = tuple(arg for i, arg in enumerate(full) if i not in self.statics)
        structure = jax.tree_util.tree_structure((dynamic, kwargs))
        if structure != self.structure:
            raise TypeError(
                f"pmap: {name} was compiled for the input pytree {self.structure}, but called "
                f"with {structure}. Lower it again for these arguments."
            )
        arguments = Arguments(self.fun, self.options, full, kwargs)
        if arguments.statics != self.statics:
            raise TypeError(
                f"pmap: {name} was compiled for the static arguments {self.statics}, but called "
                f"with {arguments.statics}. Lower it again for these arguments."
            )
        for i, (got, wanted) in enumerate(zip(arguments.avals, self.trace.body.in_avals)):
            if is_traced(arguments.leaves[i]):
                raise TypeError(
                    f"pmap: cannot apply JAX transformations to the compiled {name}, but "
                    f"{arguments.name(i)} is a tracer. Transform the pmapped function itself."
                )
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                raise TypeError(
                    f"pmap: {name} was compiled for {describe(wanted)}, but called with "
                    f"{arguments.described(i)}. Lower it again for these arguments."
                )
        arguments.check_buffers(self.trace.donated)
        return arguments.leaves


class _Stage:
    """Inherited methods work on the wrapped stage's state, and on our argument and result trees."""

    def __init__(self, wrapped: Any, signature: _Signature) -> None:
        self._wrapped, self._signature = wrapped, signature

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped":
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    @property
    def args_info(self) -> Any:
        leaves = jax.tree_util.tree_leaves(self._wrapped.args_info)
        return self._signature.structure.unflatten(leaves)

    @property
    def donate_argnums(self) -> tuple[int, ...]:
        """Positions among the dynamic arguments."""
        donated, statics = self._signature.options.donated, self._signature.statics
        return tuple(i - sum(static < i for static in statics) for i in donated)

    @property
    def in_tree(self) -> Any:
        return self._signature.structure

    @property
    def out_tree(self) -> Any:
        return self._signature.trace.out_structure


class Traced(_Stage, jax.stages.Traced):
    @classmethod
    def of(cls, map: Any, options: Options, arguments: Arguments, trace: Trace) -> Traced:
        body = trace.body
        if trace.closed_over:
            raise TypeError(
                f"pmap: cannot compile {body.name} ahead of time, because it closes over values "
                "that an enclosing transformation is tracing. Pass them as arguments."
            )
        try:
            traced = stage_on_devices(body, trace.donated)
        except DeviceCountError:
            if body.axis.devices is not None or body.axis.size != body.axis.local_size:
                raise
            # A program for a larger machine can be inspected here; only compiling it fails.
            _events.emit("legacy-semantics", f"{body.name}: lowered for a larger machine")
            size, copies = body.axis.size, spread.copies_wanted(body)
            mesh = abstract_row_mesh(size, copies)
            traced = stage(body, trace.donated, mesh, spread.even(size, size, copies))
        return cls(traced, _Signature(map, options, arguments, trace))

    def lower(self, **options: Any) -> Lowered:
        options.setdefault("lowering_platforms", self._platforms())
        with tracing.eagerly():
            return Lowered(dispatch.lower(self._wrapped, **options), self._signature)

    def _platforms(self) -> tuple[str] | None:
        body = self._signature.trace.body
        try:
            devices.layout(body)
        except DeviceCountError:
            return (body.axis.platform,)
        return None


class Lowered(_Stage, jax.stages.Lowered):
    def compile(self, *args: Any, **options: Any) -> Compiled:
        devices.layout(self._signature.trace.body)
        if _events.listeners:
            _events.emit(
                "legacy-semantics", f"{self._signature.trace.body.name}: lower().compile()"
            )
        with tracing.eagerly():
            return Compiled(self._wrapped.compile(*args, **options), self._signature)


class Compiled(_Stage, jax.stages.Compiled):
    def __init__(self, wrapped: Any, signature: _Signature) -> None:
        super().__init__(wrapped, signature)
        trace = signature.trace
        program = Program(trace.body, trace.donated, wrapped)
        self._needs_screening = program.needs_screening

        def run(*args: Any, **kwargs: Any) -> Any:
            return trace.out_structure.unflatten(program(signature.leaves(args, kwargs)))

        def miss(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            if _observers.active:
                return _observers.notify(signature.map, run, args, kwargs), None
            leaves = signature.leaves(args, kwargs)
            result = trace.out_structure.unflatten(program(leaves))
            repeats_statics = len(args) != signature.positional
            return result, None if repeats_statics else program.shortcut(leaves, result)

        self._dispatch: Callable[..., Any] = dispatch.cached_dispatch(
            trace.body.name, miss, (), place
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._needs_screening and screening.is_suspect(args, kwargs, self.donate_argnums):
            self._signature.leaves(args, kwargs)
        return self._dispatch(*args, **kwargs)
