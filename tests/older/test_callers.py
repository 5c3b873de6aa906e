"""Who gets an old behaviour, and what else has to keep working beside it."""

import copy
import dataclasses
import functools
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import pmap_compat
from tests.support import assert_close, identity, needs_our_engine, ramp

pytestmark = needs_our_engine
WHOLE = np.arange(4)


def evaluate(expression, module, file="<test>"):
    return eval(compile(expression, str(file), "eval"), globals() | {"__name__": module})


@pytest.mark.parametrize(
    "expression", ["jnp.floor(WHOLE).dtype == 'float32'", "not jnp.array(1j).astype(bool)"]
)
def test_jaxs_code_and_ours_keep_todays_meaning(written_for, expression):
    written_for("0.4.23")
    modules = "train", "flax.linen", "jax.experimental.ode", "pmap_compat._map.call"
    assert [bool(evaluate(expression, module)) for module in modules] == [True, True, False, False]


def test_a_function_keeps_its_old_meaning_when_jax_calls_it(written_for):
    written_for("0.4.23")
    for function in (jax.vmap(jnp.floor), jax.pmap(jnp.ceil), jnp.fix):
        assert function(WHOLE).dtype == np.float32
    assert pickle.loads(pickle.dumps(jnp.floor)) is jnp.floor
    assert pickle.loads(pickle.dumps(jnp)) is jnp


@pytest.mark.parametrize(("required", "shape"), [("0.4.1", (2,)), ("0.4.34", (1, 2))])
def test_a_library_that_requires_the_new_form_gets_it(written_for, tmp_path, required, shape):
    written_for("0.4.23")
    info = tmp_path / "site-packages/dm_layers-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: dm-layers\nRequires-Dist: jax>={required}\n")
    read = evaluate("lambda y: y.addressable_data(0)", "layers", info.parent / "layers/core.py")
    assert read(jax.pmap(identity)(ramp(4, 2))).shape == shape


def test_the_programs_own_patch_is_left_alone_and_can_be_undone(written_for, monkeypatch):
    written_for("0.4.23")
    with mock.patch("jax.numpy.floor") as patched:
        assert jnp.floor is patched
    with monkeypatch.context() as patch:
        patch.setattr(jnp, "floor", abs)
    assert jnp.floor(WHOLE).dtype == np.float32
    assert evaluate("jnp.floor(WHOLE).dtype", "jax.nn") == np.int32


def test_shards_are_rows_and_make_the_array_again(written_for):
    written_for("0.4.23")
    y = jax.pmap(identity, out_axes=1)(ramp(4, 2))
    shards = y.addressable_shards
    assert [shard.index for shard in shards] == [(slice(None), row) for row in range(4)]
    assert_close([shard.data for shard in shards], list(ramp(4, 2)))
    assert [shard.data.devices() for shard in shards] == [{d} for d in jax.devices()[:4]]
    parts = [shard.data for shard in shards]
    assert_close(jax.make_array_from_single_device_arrays(y.shape, y.sharding, parts), y)
    assert_close(pmap_compat.unreplicate(jax.pmap(identity)(ramp(4, 2))), ramp(4, 2)[0])
    jax.config.update("jax_pmap_no_rank_reduction", True)
    assert y.addressable_data(0).shape == (2, 1)


def test_a_spec_that_counts_as_a_tuple_is_still_a_spec(written_for):
    written_for("0.4.38")
    spec = PartitionSpec("a", None)
    assert isinstance(spec, tuple) and spec.__class__ is PartitionSpec and spec != ("a",)
    assert not evaluate("isinstance(PartitionSpec(), tuple)", "jax.nn")
    for again in (pickle.loads(pickle.dumps(spec)), copy.deepcopy(spec), *jax.tree.leaves([spec])):
        assert type(again) is PartitionSpec and again == spec


def test_a_tap_is_told_the_device_of_its_row(written_for):
    written_for("0.4.13")
    from jax.experimental import host_callback

    seen = {}

    def tap(value, transforms, device):
        seen[int(value)] = device.id

    body = functools.partial(host_callback.id_tap, tap, tap_with_device=True)
    jax.pmap(jax.pmap(body, "inner"))(WHOLE.reshape(2, 2))
    with pytest.raises(NotImplementedError, match="axis_name"):
        jax.pmap(jax.pmap(body))(WHOLE.reshape(2, 2))
    jax.pmap(body, devices=jax.devices()[:4:-1])(np.arange(4, 7))
    host_callback.barrier_wait()
    assert seen == {0: 0, 1: 1, 2: 2, 3: 3, 4: 7, 5: 6, 6: 5}


def test_the_stack_of_traces_tells_each_transformation_apart(written_for):
    written_for("0.4.13")
    seen = []

    def note(x):
        stack = jax.core.thread_local_state.trace_state.trace_stack.stack
        seen.append((stack[-1].level, jax.core.cur_sublevel().level))
        return x

    for function in (note, jax.vmap(note), jax.jit(note), jax.jit(jax.vmap(note))):
        function(WHOLE)
    assert seen == [(0, 0), (1, 0), (1, 1), (2, 1)]
    jax.vmap(lambda x: seen.append(jax.core.find_top_trace([x]).main is x._trace.main))(WHOLE)
    assert seen[-1] is True


def test_names_for_type_tests_cannot_be_constructed(written_for):
    written_for("0.3.15")
    from jax.experimental.global_device_array import GlobalDeviceArray
    from jax.tools import colab_tpu

    runtime = jax.lib.xla_extension
    assert isinstance(jax.devices("cpu")[0], runtime.CpuDevice)
    assert not isinstance(jax.devices("cpu")[0], (runtime.GpuDevice, GlobalDeviceArray))
    assert isinstance(jax.jit(lax.neg), jax.xla.xe.CompiledFunction)
    with pytest.raises(NotImplementedError, match="GlobalDeviceArray"):
        GlobalDeviceArray((1,))
    with pytest.raises(RuntimeError, match="Delete the call"):
        colab_tpu.setup_tpu()


def test_what_cannot_be_restored_raises(written_for):
    written_for("0.4.23")
    with pytest.raises(NotImplementedError, match="real sign"):
        jax.nn.logsumexp(np.array([1j]), return_sign=True)


def test_a_dataclass_takes_an_array_but_still_no_list(written_for):
    written_for("0.4.13")

    @dataclasses.dataclass(frozen=True)
    class Scale:
        plain: np.ndarray = WHOLE
        described: np.ndarray = dataclasses.field(default=WHOLE, repr=False)

    assert Scale().plain is Scale.plain is Scale().described is WHOLE
    assert "described" not in repr(Scale())
    with pytest.raises(ValueError, match="mutable default"):
        dataclasses.make_dataclass("Sizes", [("sizes", list, [])])
