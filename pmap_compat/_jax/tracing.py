"""Tracing state and jaxpr evaluation, for which JAX has no public interface."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental import checkify

from pmap_compat._jax import find, require

# Whether a call runs now, or is being traced by jit, grad, vmap or another pmap.
is_top_level: Callable[[], bool] = require("core:trace_state_clean")
# Every setting that jit's own tracing cache depends on.
settings: Callable[[], Hashable] = require("config:trace_context")

_axis_env = require("core:get_axis_env")
_bind_axes = require("core:extend_axis_env_nd")
_NamedAxisEffect = require("core:NamedAxisEffect")
_ordered_effects = require("effects:ordered_effects")
_source_info = require("source_info_util")
_concrete_mesh = find("config:device_context") or find("mesh:device_context")
_abstract_mesh = find("config:abstract_mesh_context_manager") or find(
    "mesh:abstract_mesh_context_manager"
)
_no_concrete_mesh = find("mesh:empty_concrete_mesh")
_no_abstract_mesh = find("mesh:empty_abstract_mesh")
_hide_frames = find("traceback_util:register_exclusion")
_skip_frames = find("source_info_util:register_exclusion")
_lower_high_types = find("interpreters.partial_eval:lower_jaxpr2")
_checkify_rules = find("checkify:error_checks")
_checkify_jaxpr = require("checkify:checkify_jaxpr")
_needs_devices = find("dispatch:prim_requires_devices_during_lowering")


def axis_is_bound(name: Hashable) -> bool:
    return _axis_env().axis_exists(name)


def effects_outside(jaxpr: Any, names: Sequence[Hashable]) -> set[Any]:
    """The effects of `jaxpr` that a map binding `names` passes on to its caller."""
    return set(jaxpr.effects) - {_NamedAxisEffect(name) for name in names}


def has_side_effects(effects: Any) -> bool:
    return any(type(effect) is not _NamedAxisEffect for effect in effects)


def has_ordered_effects(jaxpr: Any) -> bool:
    return any(_ordered_effects.contains(effect) for effect in jaxpr.effects)


def has_mesh_context() -> bool:
    if _concrete_mesh is None or _abstract_mesh is None:
        return False
    meshes = _concrete_mesh.value, _abstract_mesh.value
    return any(not getattr(mesh, "empty", True) for mesh in meshes)


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Leave the caller's `jax.set_mesh`. The public `set_mesh(None)` refuses to inside a jit."""
    if not has_mesh_context():
        yield
        return
    concrete = _concrete_mesh.swap_local(_no_concrete_mesh)
    abstract = _abstract_mesh.swap_local(_no_abstract_mesh)
    try:
        yield
    finally:
        _abstract_mesh.set_local(abstract)
        _concrete_mesh.set_local(concrete)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Run our own small programs at once, whatever the caller is in the middle of."""
    with without_mesh(), jax.core.eval_context(), jax.disable_jit(False):
        yield


def source_of(equation: Any) -> Any:
    """The source line and name scope of `equation`, below the current scope."""
    info = equation.source_info
    return info.replace(name_stack=_source_info.current_name_stack() + info.name_stack)


def origin_of(equation: Any) -> contextlib.AbstractContextManager[None]:
    """Credit new equations to the source of `equation`."""
    info = source_of(equation)
    return _source_info.user_context(info.traceback, name_stack=info.name_stack)


def rebind(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Apply a primitive with parameters in the form that an equation stores them."""
    prepared = primitive.get_bind_params(params)
    functions, params = prepared if isinstance(prepared, tuple) else ((), prepared)
    results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


def with_plain_primitives(jaxpr: Any, axes: Sequence[tuple[Hashable, int]]) -> Any:
    """Expand high-level ("hijax") primitives, which may hide collectives."""
    if _lower_high_types is not None and getattr(jaxpr, "is_high", False):
        with _bind_axes(axes), without_mesh():
            return _lower_high_types(jaxpr)
    return jaxpr


def hide_frames(directory: str) -> None:
    """Keep our frames out of filtered tracebacks and of the source lines in profiles."""
    for register in (_hide_frames, _skip_frames):
        if register is not None:
            register(directory)


def lower_with_devices(primitive: Any) -> None:
    """Have jit tell the lowering of `primitive` its devices, which callbacks need."""
    if _needs_devices is not None:
        _needs_devices.add(primitive)


def register_checkify(primitive: Any, run: Callable[..., tuple[Any, Any]]) -> None:
    """Have checkify call `run(enabled_errors, operands, **params)` for an error and the results."""

    def rule(*arguments: Any, **params: Any) -> Any:
        # Releases differ in what they pass before the enabled errors.
        start = next(i for i, a in enumerate(arguments) if isinstance(a, (set, frozenset)))
        *context, earlier = arguments[:start]
        enabled, *operands = arguments[start:]
        error, results = run(frozenset(enabled), operands, **params)
        check = jax.make_jaxpr(lambda error: checkify.check_error(error))(error)
        parts = jax.tree_util.tree_leaves(error)
        return _checkify_jaxpr(*context, check, enabled, earlier, *parts)[0], results

    if _checkify_rules is not None:
        _checkify_rules[primitive] = rule
