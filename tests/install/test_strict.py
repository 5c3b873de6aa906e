"""The report's promise: a program that it says nothing about runs the same on stock JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pmap_compat
from pmap_compat import LegacyBehaviorError, _events, replicate, shard, strict, unreplicate
from tests.support import (
    assert_close,
    devices,
    identity,
    needs_our_engine,
    on_mesh,
    plus_total,
    ramp,
)

pytestmark = needs_our_engine
X = ramp(4, 2)


def output(x=X, **options):
    return jax.pmap(identity, **options)(x)


def on_explicit_mesh(x):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))


def jit_on(*spec):
    return jax.jit(jnp.square, in_shardings=on_mesh(X, range(4), *spec).sharding)


def training_loop():
    step = jax.pmap(lambda w, x: (w - lax.pmean(x.mean(0), "i"), x.sum()), "i", donate_argnums=0)
    weights = replicate(np.ones(2, np.float32))
    for batch in (shard(ramp(16, 2)), ramp(8, 2, 2)):
        weights, loss = step(weights, batch)
    return unreplicate(weights), float(loss.mean())


MIGRATED = {
    "a training loop": training_loop,
    "arithmetic on outputs": lambda: (output() * 2 + output()).sum() + jnp.ones(()),
    "an input in place": lambda: output(on_mesh(X, range(4), "x")),
    "an unmapped total": lambda: jax.pmap(lambda x: lax.psum(x, "i"), "i", out_axes=None)(X) + 1,
    "an output sliced within its rows": lambda: output(output(ramp(4, 1, 3))[:, 0] * 2),
    "a negative axis for no leaf": lambda: jax.pmap(lambda x: (x, ()), out_axes=(0, -1))(X),
    "matching in_shardings": lambda: jit_on("x")(output()),
    "a static argument": lambda: jax.pmap(lambda x, n: x * n, static_broadcasted_argnums=1)(X, 2),
}
RELIANT = {
    "committed input": ("reshard", lambda: output(jax.device_put(X, devices(1)[0]))),
    "sliced output": ("reshard", lambda: output(output()[1:3])),
    "transposed output": ("reshard", lambda: output(output(ramp(4, 4)).T)),
    "a negative axis": ("legacy-semantics", lambda: output(out_axes=-1)),
    "explicit input": ("reshard", lambda: output(on_explicit_mesh(X))),
    "row": ("row-read", lambda: output()[0]),
    "committed operand": ("mixed-placement", lambda: output() + jax.device_put(1.0, devices(7)[0])),
    "derived values": ("mixed-placement", lambda: output().mean() + output(X[:2]).mean()),
    "explicit operand": ("mixed-placement", lambda: output() + on_explicit_mesh(X)),
    "other in_shardings": ("mixed-placement", lambda: jit_on()(output())),
    "nest": ("nesting", lambda: jax.pmap(jax.pmap(identity))(X)),
    "more rows": ("oversubscription", lambda: output(ramp(16), oversubscribe=True)),
    "function": ("removed-name", lambda: jax.device_put_replicated(1, jax.devices())),
    "option": ("removed-name", lambda: jax.config.jax_pmap_shmap_merge),
    "attribute": ("removed-name", lambda: output().sharding.devices),
    "one donated row": ("legacy-semantics", lambda: output(jnp.ones((1, 2)), donate_argnums=0)),
    "donated to jit": ("legacy-semantics", lambda: jax.jit(jnp.square, donate_argnums=0)(output())),
    "a larger machine": ("legacy-semantics", lambda: jax.pmap(identity).lower(ramp(16))),
    "empty argument": (
        "legacy-semantics",
        lambda: jax.pmap(lambda _, pair: sum(pair), in_axes=(None, 0))(None, (X, X)),
    ),
    "differing copies": ("legacy-semantics", lambda: output(out_axes=None)),
    "under jit": ("legacy-semantics", lambda: jax.jit(jax.pmap(plus_total, "i"))(X)),
}


@pytest.mark.parametrize("program", MIGRATED.values(), ids=MIGRATED)
def test_a_program_that_passes_gives_the_same_answers_on_stock_jax(program):
    with pmap_compat.install(), strict():
        shimmed = jax.device_get(program())
    assert_close(jax.device_get(program()), shimmed)


@pytest.mark.parametrize(("kind", "program"), RELIANT.values(), ids=RELIANT)
def test_reliance_is_refused_at_the_users_line_even_when_warm(installed, kind, program):
    program(), program()
    with strict(), pytest.raises(LegacyBehaviorError, match=rf"test_strict\.py:\d+: {kind} "):
        program()


def test_a_reduction_is_refused_where_stock_jax_would_overflow():
    def program(scale):
        total = jax.jit(lambda s: lax.psum(s, "i"))
        return jax.pmap(lambda x, s: x * total(s), "i", in_axes=(0, None))(halves, scale)

    halves, events = np.ones(4, np.float16), []
    stock = program(2.0**15)
    with pmap_compat.install(), _events.listening(events.append):
        assert program(np.float32(2**15)).tolist() == [2**17] * 4 and events == []
        assert program(2.0**15).tolist() == [2**17] * 4
    assert ["weakly typed" in e.subject for e in events] == [True] * int(np.isinf(stock).any())


def test_the_report_makes_no_transfer_of_its_own(installed):
    rows, square, events = output(), jit_on("x"), []
    first = jax.pmap(lambda x: lax.psum(x, "i"), "i", out_axes=None)
    with _events.listening(events.append), jax.transfer_guard("disallow_explicit"):
        jax.jit(jnp.negative, in_shardings=first(rows).sharding)(first(rows))
        first(square(rows))
    assert events == []


def test_a_function_wrapped_for_each_call_before_the_block_is_still_seen():
    def call():
        return pmap_compat.pmap(identity)(jax.device_put(X, jax.devices()[5]))

    call(), call()
    with strict(), pytest.raises(LegacyBehaviorError):
        call()


def test_an_argument_is_reported_once_for_all_its_leaves():
    tree, events = jax.device_put({"w": X, "b": X}, jax.devices()[5]), []
    with _events.listening(events.append):
        pmap_compat.pmap(identity)(tree)
    assert [(e.subject, e.nbytes) for e in events] == [("identity: argument x", 2 * X.nbytes)]
