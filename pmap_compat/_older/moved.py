"""Names that JAX moved without changing them, each with its public home today."""

from __future__ import annotations


def _moved(old_module: str, new_module: str, names: str) -> dict[str, str]:
    return {f"{old_module}.{name}": f"{new_module}.{name}" for name in names.split()}


MOVES: dict[str, str] = {
    **_moved(
        "jax",
        "jax.tree_util",
        """tree_flatten tree_leaves tree_map tree_structure tree_transpose tree_unflatten
        treedef_is_leaf""",
    ),
    **_moved(
        "jax.core",
        "jax.extend.core",
        """AbstractToken ClosedJaxpr DebugInfo DropVar Effect Jaxpr JaxprEqn Literal Primitive
        Token TraceTag Var check_jaxpr concrete_or_error find_top_trace gensym
        get_opaque_trace_state jaxpr_as_fun jaxprs_in_params mapped_aval new_jaxpr_eqn no_effects
        nonempty_axis_env_DO_NOT_USE primal_dtype_to_tangent_dtype set_current_trace subjaxprs
        take_current_trace unmapped_aval unsafe_am_i_under_a_jit_DO_NOT_USE
        unsafe_am_i_under_a_vmap_DO_NOT_USE unsafe_get_axis_names_DO_NOT_USE valid_jaxtype""",
    ),
    **_moved(
        "jax.core",
        "jax.errors",
        "ConcretizationTypeError InconclusiveDimensionOperation JaxprTypeError",
    ),
    **_moved("jax.core", "jax.extend.core.primitives", "call_p closed_call_p"),
    **_moved("jax.ad_checkpoint", "jax", "checkpoint remat"),
    "jax.ArrayRef": "jax.Ref",
    "jax.array_ref": "jax.new_ref",
    "jax.core.get_aval": "jax.typeof",
    "jax.experimental.MutableArray": "jax.Ref",
    "jax.experimental.enable_x64": "jax.enable_x64",
    "jax.interpreters.ad.custom_lin_p": "jax.extend.core.primitives.custom_lin_p",
    "jax.interpreters.partial_eval.Jaxpr": "jax.extend.core.Jaxpr",
    "jax.ref.ArrayRef": "jax.Ref",
    "jax.ref.array_ref": "jax.new_ref",
    "jax.sharding.GSPMDSharding": "jax.extend.sharding.GSPMDSharding",
}
