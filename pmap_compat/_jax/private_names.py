"""Every private JAX name that this package uses: who needs it, and what happens without it.

An extra's self-test stands beside its code, under `@EXTRA.self_test`. The hooks of `install()` are
tested by the function of `hooks` that hands them out. An extra changes no answer.
"""

from __future__ import annotations

from pmap_compat._jax.extras import Extra, Need

CALL_CACHE = Extra(
    "call-cache",
    "repeats a call from C++, as jit does",
    without="every call runs through Python",
    function="lib:_jax.pjit",
    keys="interpreters.pxla:JitGlobalCppCacheKeys",
    Shortcut="interpreters.pxla:MeshExecutableFastpathData",
    registry="tree_util:dispatch_registry",
    clear_all="lib:_jax.PjitFunctionCache.clear_all",
)
SHARD_ACCESS = Extra(
    "shard-access",
    "reads and relabels an array's buffers directly",
    without="`addressable_shards` is used, and a row is read through the host",
    since=(0, 7),
    Array="array:ArrayImpl",
    shards="array:ArrayImpl._arrays",
    any_shard="array:ArrayImpl._fully_replicated_shard",
    relabel="array:ArrayImpl._rewrap_with_aval_and_sharding",
    layout="array:ArrayImpl._pjrt_layout",
)
BATCHED_TRANSFERS = Extra(
    "batched-transfers",
    "sends all the shards of an array, or of many, in one step",
    without="`jax.device_put` moves them",
    put="lib:xla_client.batched_device_put",
    copy_all="lib:xla_client.batched_copy_array_to_devices_with_sharding",
    shard_args="interpreters.pxla:shard_args",
    reuse_input="lib:xla_client.ArrayCopySemantics.REUSE_INPUT",
)
COMBINED_REDUCTIONS = Extra(
    "combined-reductions",
    "reduces small leaves together, on the CPUs of one process",
    without="each leaf has a collective of its own",
)
DIRECT_LAUNCH = Extra(
    "direct-launch",
    "launches across processes with no second look at the arguments, and pairs their collectives",
    without="on CPUs from JAX 0.12, processes whose programs differ get an error",
    Launcher="interpreters.pxla:ExecuteReplicated",
    execute="lib:_jax.LoadedExecutable.execute_sharded",
)
CHECKIFY = Extra(
    "checkify",
    "lets `checkify` see into a map",
    without="`checkify` around a map is an error; inside the body it works",
    rules="checkify:error_checks",
    evaluate="checkify:checkify_jaxpr",
)
MESH_EXIT = Extra(
    "mesh-exit",
    "leaves the caller's `jax.set_mesh` under any transformation",
    without="before JAX 0.12, a map under both `set_mesh` and `vmap` may be an error",
    concrete="config:device_context|mesh:device_context",
    no_mesh="mesh:empty_concrete_mesh",
)
FREED_EXECUTABLES = Extra(
    "freed-executables",
    "clears an entry that one of JAX's caches would hold for ever",
    without="some executables stay in memory until `jax.clear_caches()`",
    since=(0, 11),
    evict="interpreters.pxla:_dce_jaxpr.evict_weakref",
)
HOST_GATHER = Extra(
    "host-gather",
    "under `install()`, brings an output, or just its row `x[-1]`, to one device in one step",
    without="JAX first looks at every shard",
    Array="array:ArrayImpl",
    movers="interpreters.pxla:shard_arg_handlers",
)

# Without one of these, install() warns and restores the rest.
INDEXING = Need(
    "install: x[i]",
    without="`x[i]` on an output involves every device",
    Array="array:ArrayImpl",
    Keys="random.prng:PRNGKeyArray|prng:PRNGKeyArray",
)
MIXING = Need(
    "install: mixing",
    without="outputs are committed to their devices",
    Array="array:ArrayImpl",
    Keys="random.prng:PRNGKeyArray|prng:PRNGKeyArray",
    type_rules="core:pytype_aval_mappings",
    describe="pjit:convert_to_metaty",
    resolve="pjit:_resolve_in_shardings",
    unspecified="sharding_impls:UNSPECIFIED",
    call="pjit:_pjit_call_impl_python",
    shortcut="pjit:_get_fastpath_data",
    check_arguments="interpreters.pxla:check_array_xla_sharding_layout_match",
    copy="lax.lax:copy_p",
    clear_all="lib:_jax.PjitFunctionCache.clear_all",
    # These keep the entries of jitted functions that are gone, for when they are built again.
    clear_plain="pjit:_cpp_pjit_cache_fun_only.clear",
    clear_explicit="pjit:_cpp_pjit_cache_explicit_attributes.clear",
)
JIT_DEVICES = Need(
    "install: pmap under jit",
    without="a pmap inside a `jit` that is bound to other devices is an error",
    lower="interpreters.pxla:lower_sharding_computation",
    inner_shardings="dispatch:get_intermediate_shardings",
    agree="interpreters.pxla:_get_and_check_device_assignment",
    argument_kind="stages:MismatchType.ARG_SHARDING",
)
HOOKS = [INDEXING, MIXING, JIT_DEVICES]
