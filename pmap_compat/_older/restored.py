"""What comes back although it has no public home today."""

from __future__ import annotations

from pmap_compat._older.entry import within

_EXTENSIONS = ("jax.lib.xla_extension", "jaxlib.xla_extension")

# Plain `install()` restores these, with everything that can be restored of the two modules: a
# library that finds a module expects all of it.
PMAPS_OWN = (
    *within("jax", "device_put_replicated device_put_sharded pmap(global_arg_shapes=)"),
    *("jax.interpreters.pxla.xla_pmap_p", "jax.extend.core.primitives.xla_pmap_p"),
    *("jax._src.interpreters.pxla.xla_pmap_p", "jaxlib.xla_client.PmapSharding"),
    *("jax.sharding.PmapSharding", *_EXTENSIONS),
    *("jax_eager_pmap", "jax_pmap_no_rank_reduction", "jax_pmap_shmap_merge"),
)

# JAX still has these, and only stopped exporting them.
UNEXPORTED = {
    *within("jax", "curry"),
    *within("jax._src.device_array", "DeviceArray reconstruct_device_array"),
    "jax.cloud_tpu_init.cloud_tpu_init",
    *within(
        "jax.config",
        """DEFINE_bool DEFINE_enum DEFINE_float DEFINE_integer DEFINE_string define_bool_state
        define_enum_state define_float_state define_int_state define_string_or_object_state
        define_string_state""",
    ),
    *within(
        "jax.core",
        """AxisName AxisSize EvalTrace InputType JaxprPpContext JaxprPpSettings OpaqueTraceState
        OutputType TRACER_LEAK_DEBUGGER_WARNING abstract_token aval_mapping_handlers
        canonicalize_dim canonicalize_shape concretization_function_error custom_typechecks
        dedup_referents definitely_equal dimension_as_value escaped_tracer_error extend_axis_env_nd
        full_lower get_referent is_concrete is_constant_dim is_constant_shape is_empty_shape
        join_effects leaked_tracer_error literalable_types maybe_find_leaked_tracers no_axis_name
        pp_eqn_rules reset_trace_state safe_map safe_zip trace_ctx
        trace_state_clean typecheck typecompat typematch""",
    ),
    "jax.dlpack.to_dlpack",
    "jax.experimental.compilation_cache.compilation_cache.is_initialized",
    *within("jax.experimental.maps", "thread_resources"),
    "jax.experimental.shard_map.shard_map_p",
    *within(
        "jax.interpreters.ad",
        """bilinear_transpose defjvp_zero linear_jvp linear_transpose linear_transpose2
        rearrange_binders reducing_transposes standard_jvp standard_jvp2 zero_jvp""",
    ),
    *within(
        "jax.interpreters.batching",
        """BatchTrace BatchTracer NotMapped ZeroIfMapped batch batch_jaxpr batch_jaxpr2
        from_elt_handlers is_vmappable make_iota_handlers moveaxis spec_types to_elt_handlers
        vmappables""",
    ),
    "jax.interpreters.mlir.custom_call",
    *within(
        "jax.interpreters.partial_eval",
        """DynamicJaxprTrace JaxprTrace const_fold_rules custom_staging_rules forwarding_rules
        has_effects make_jaxpr_effects move_binders_to_front partial_eval_jaxpr_custom
        partition_pvals""",
    ),
    *within(
        "jax.interpreters.pxla",
        """ArrayMapping MeshExecutable are_hlo_shardings_equal array_mapping_to_axis_resources
        global_aval_to_result_handler global_result_handlers is_hlo_sharding_replicated
        op_sharding_to_indices""",
    ),
    *within(
        "jax.interpreters.xla",
        "Buffer DeviceArray _DeviceArray canonicalize_dtype pytype_aval_mappings",
    ),
    *within("jax.lax", "naryop standard_naryop standard_primitive standard_unop unop"),
    *within(
        "jax.lib.xla_client",
        """ArrayImpl Client CompileOptions DeviceAssignment Frame HloSharding OpSharding
        PrimitiveType Shape Traceback XlaComputation get_topology_for_devices
        register_custom_call_target""",
    ),
    *(
        name
        for module in _EXTENSIONS
        for name in within(
            module,
            """ArrayImpl DistributedRuntimeClient HloModule HloPrintOptions OpSharding PjitFunction
            PjitFunctionCache get_distributed_runtime_client get_distributed_runtime_service
            hlo_module_cost_analysis jax_jit pytree""",
        )
    ),
    *within(
        "jaxlib.xla_extension",
        """Client CompileOptions CompiledMemoryStats DeviceAssignment DeviceList
        DistributedRuntimeService Executable Frame GSPMDSharding HloSharding LoadedExecutable Memory
        PrimitiveType Shape Traceback XlaComputation batched_device_put collect_garbage
        register_custom_call_target""",
    ),
    *(f"{module}.CompiledFunction" for module in _EXTENSIONS),
    *within("jaxlib.xla_extension", "DeviceArray DeviceArrayBase"),
    *within("jax.lib", "xla_bridge._backends xla_client._local_backends"),
    "jax.numpy.DeviceArray",
    *within("jax.random", "PRNGKeyArray default_prng_impl"),
    *within(
        "jax.util",
        """HashableFunction cache safe_map safe_zip split_list split_list_checked subvals to_dlpack
        toposort unzip2 wrap_name wraps""",
    ),
}

# This package rebuilds these from what JAX has today. Each has what to write instead.
REBUILT = {
    **dict.fromkeys(
        within("jax", "device_put_replicated device_put_sharded"),
        "use the function of that name in pmap_compat",
    ),
    "jax.pmap(global_arg_shapes=)": "leave it out",
    **dict.fromkeys(
        (name for name in PMAPS_OWN if name.endswith(".xla_pmap_p")),
        "delete this case: a pmap is now a jit of a shard_map",
    ),
    **dict.fromkeys(
        [
            *("jax.sharding.PmapSharding", "jax.sharding.PositionalSharding"),
            *("jaxlib.xla_client.PmapSharding", "jaxlib.xla_extension.PmapSharding"),
        ],
        "use jax.sharding.NamedSharding",
    ),
    **dict.fromkeys(
        (name for module in _EXTENSIONS for name in within(module, "PmapFunction pmap_lib")),
        "use pmap_compat.PmapFunction",
    ),
    **dict.fromkeys(
        ["jax._src.partition_spec.unpickle_pspec", "jax._src.prng"],
        "load the pickle that names it once under `--written-for`, and save it again",
    ),
    **dict.fromkeys(
        within("jax.Array", "device_buffer device_buffers"), "use x.addressable_shards"
    ),
    **dict.fromkeys(
        within("jax.Array", "broadcast broadcast_in_dim"), "use the function in jax.lax"
    ),
    "jax.Array.split": "use jax.numpy.split",
    **dict.fromkeys(["jax.Array.layout", "jax.ShapeDtypeStruct.layout"], "use x.format"),
    "jax.ShapeDtypeStruct.named_shape": "leave it out: it was empty outside xmap",
    "jax.core.ShapedArray.named_shape": "leave it out: it was empty outside xmap",
    **dict.fromkeys(
        ["jax.ShapeDtypeStruct.vma", "jax.core.ShapedArray.vma"], "use manual_axis_type.varying"
    ),
    "jax.config.FLAGS": "use jax.config.update and jax.config.values",
    "jax.config.enable_omnistaging": "delete the call",
    "jax.config.omnistaging_enabled": "delete the test: it is always on",
    **dict.fromkeys(
        within("jax.core", "MainTrace Sublevel Trace.level cur_sublevel thread_local_state"),
        "compare jax.extend.core.get_opaque_trace_state() values",
    ),
    **dict.fromkeys(
        within("jax.core", "DimSize NamedShape Shape as_named_shape"), "use int and tuples of int"
    ),
    **dict.fromkeys(within("jax.core", "ConcreteArray DShapedArray"), "use jax.core.ShapedArray"),
    "jax.core.is_opaque_dtype": "use jax.dtypes.issubdtype(dtype, jax.dtypes.extended)",
    "jax._src.numpy.lax_numpy._ScalarMeta": "use type(jax.numpy.float32)",
    "jax._src.numpy.lax_numpy.isin": "use jax.numpy.isin",
    "jax.experimental.global_device_array.GlobalDeviceArray": "use jax.Array",
    "jax.interpreters.partial_eval.trace_to_jaxpr": "use trace_to_jaxpr_nounits",
    **dict.fromkeys(
        within("jax.interpreters.pxla", "MapTracer multi_host_supported_collectives"),
        "delete this case: a pmap is now a jit of a shard_map",
    ),
    **dict.fromkeys(
        within("jax.interpreters.xla", "lower_fun register_translation"),
        "use lower_fun and register_lowering of jax.interpreters.mlir",
    ),
    **dict.fromkeys(within("jax.interpreters.xla", "xb xc xe"), "use jax.extend.backend and jax"),
    "jax.lib.xla_client.Client.get_default_device_assignment": "use jax.devices()",
    **dict.fromkeys(
        (
            name
            for module in _EXTENSIONS
            for name in within(module, "CpuDevice GpuDevice TpuDevice")
        ),
        "use jax.Device and its platform",
    ),
    "jax.tools.colab_tpu": "delete the import",
    **dict.fromkeys(
        within("jax.tree_util", "AttributeKeyPathEntry GetitemKeyPathEntry register_keypaths"),
        "use register_pytree_with_keys, with GetAttrKey, DictKey and SequenceKey",
    ),
    "jax.core.axis_frame": "use jax.lax.axis_size, which raises NameError outside a map",
    **dict.fromkeys(
        [
            *("jax.core.raise_to_shaped", "jax._src.core.raise_to_shaped"),
            "jax.abstract_arrays.raise_to_shaped",
        ],
        "delete the call: every abstract value is shaped",
    ),
    "jax.core.lattice_join": "use either argument: their types have to match",
    "jax.extend.core.Primitive.map_primitive": "delete this case: no primitive is a map",
    **dict.fromkeys(
        [
            "jax.custom_derivatives.custom_jvp_call_jaxpr_p",
            "jax.extend.core.primitives.custom_jvp_call_jaxpr_p",
            "jax.interpreters.xla.xla_call_p",
        ],
        "delete this case: no jaxpr holds the primitive",
    ),
    "jax._src.core.ClosedJaxpr": "use jax.extend.core.ClosedJaxpr",
    "jax._src.core.MutableArray": "use jax.Ref",
    "jax._src.core.get_aval": "use jax.typeof",
    "jax._src.core.mutable_array": "use jax.new_ref",
    "jax._src.pjit.pjit_p": "use jax.extend.core.primitives.jit_p",
    **dict.fromkeys(
        ["jax.experimental.disable_x64", "jax.experimental.x64_context.disable_x64"],
        "use jax.enable_x64(False)",
    ),
    **dict.fromkeys(
        within("jax.experimental.host_callback", "barrier_wait call id_print id_tap"),
        "use jax.debug.callback, jax.experimental.io_callback and jax.effects_barrier",
    ),
    **dict.fromkeys(
        [
            *within("jax.experimental.layout.Layout", "device_local_layout dll sharding"),
            *within("jax.experimental.layout.Format", "device_local_layout dll"),
            *within("jax.experimental.layout", "Layout(device_local_layout=) Layout(sharding=)"),
        ],
        "use jax.experimental.layout.Format, with its `layout` and `sharding`",
    ),
    "jax.interpreters.ad.Zero.from_value": "use Zero(jax.typeof(x).to_tangent_aval())",
    "jax.interpreters.ad.Zero.from_primal_value": "use Zero(jax.typeof(x).to_tangent_aval())",
    "jax.interpreters.batching.not_mapped": "use None",
    "jax.interpreters.pxla.ShardedDeviceArray": "use jax.Array",
    "jax.lax.pvary": "use jax.lax.pcast(x, axis_name, to='varying')",
    "jax.lax.tie_in": "use the second argument",
    "jax.lax.zeros_like_array": "use jax.numpy.zeros_like",
    **dict.fromkeys(within("jax.numpy", "NINF NZERO PZERO"), "write -jnp.inf, -0.0 or 0.0"),
    "jax.numpy.in1d": "use jax.numpy.isin",
    "jax.numpy.issubsctype": "use jax.numpy.issubdtype",
    "jax.numpy.msort": "use jax.numpy.sort(x, axis=0)",
    **dict.fromkeys(
        within("jax.ops", "index_add index_max index_min index_mul index_update"),
        "use x.at[index].set(y), or its add, max, min or multiply",
    ),
    **dict.fromkeys(
        within("jax.random", "rbg_key threefry2x32_key unsafe_rbg_key"),
        "use jax.random.PRNGKey(seed, impl=...)",
    ),
    "jax.random.shuffle": "use jax.random.permutation(key, x, axis, independent=True)",
    "jax.scipy.special.sph_harm": "use jax.scipy.special.sph_harm_y",
    "jax.sharding.NamedSharding.with_spec": "use sharding.update(spec=...)",
    "jax.sharding.use_mesh": "use jax.set_mesh",
    "jax.spmd_mode": "delete it: every mode is allowed",
    **dict.fromkeys(
        within("jax.stages.Compiled", "input_layouts output_layouts"),
        "use input_formats and output_formats",
    ),
    "jax.tree_util.build_tree": "use treedef.from_iterable_tree",
    **dict.fromkeys(
        within("jax.util", "as_hashable_function split_dict"), "keep a copy in your own code"
    ),
}

# Options that are gone, each with the value by which today's JAX always behaves.
FIXED_OPTIONS = {
    "jax_array": True,
    "jax_coordination_service": True,
    "jax_cpu_enable_gloo_collectives": True,
    "jax_data_dependent_tracing_fallback": False,
    "jax_dynamic_shapes": False,
    "jax_eager_pmap": True,
    "jax_enable_custom_vjp_by_custom_transpose": False,
    "jax_enable_memories": True,
    "jax_experimental_name_stack": True,
    "jax_host_callback_legacy": False,
    "jax_jit_pjit_api_merge": True,
    "jax_parallel_functions_output_gda": False,
    "jax_pmap_no_rank_reduction": True,
    "jax_pmap_shmap_merge": False,
    "jax_remat_opt_barrier": True,
    "jax_spmd_mode": "allow_all",
}
