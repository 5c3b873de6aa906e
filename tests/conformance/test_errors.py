import jax
import jax.numpy as jnp
import pytest

from pmap_compat import pmap
from tests.support import ON_LEGACY, devices, identity, plus_total, ramp


def step(params, batch):
    return batch


CASES = {
    "sizes differ": (
        lambda: pmap(step)({"w": ramp(4, 2)}, ramp(3)),
        ValueError,
        r"params\['w'\].*\(4, 2\)(.|\n)*batch.*\(3,\)(.|\n)*in_axes=None",
    ),
    "rank too low": (
        lambda: pmap(step)([ramp(4), 1.0], ramp(4)),
        ValueError,
        r"params\[1\].*\(\).*in_axes=None",
    ),
    "too many rows": (
        lambda: pmap(step)((), ramp(9, 2)),
        ValueError,
        r"batch.*\(9, 2\).*only 8.*oversubscribe=True",
    ),
    "too many nested rows": (
        lambda: pmap(pmap(identity))(ramp(3, 4)),
        ValueError,
        r"3 x 4 = 12.*only 8.*oversubscribe=True.*vmap",
    ),
    "fewer rows than devices": (
        lambda: pmap(step, devices=devices(0, 1, 2))((), ramp(2)),
        ValueError,
        r"batch.*\(2,\).*`devices`, which is 3",
    ),
    "nothing mapped": (lambda: pmap(step, in_axes=None)(1, 2), ValueError, "non-None"),
    "duplicate devices": (
        lambda: pmap(identity, devices=devices(0, 0))(ramp(2)),
        ValueError,
        "duplicates.*once",
    ),
    "no devices": (lambda: pmap(identity, devices=[])(ramp(2)), ValueError, "non-empty"),
    "axis_size": (
        lambda: pmap(step, axis_size=2)((), ramp(4)),
        ValueError,
        "axis_size 2.*4.*batch",
    ),
    "unhashable static": (
        lambda: pmap(step, static_broadcasted_argnums=0)([1], ramp(2)),
        ValueError,
        "params is of type list.*tuple",
    ),
    "static by keyword": (
        lambda: pmap(step, static_broadcasted_argnums=1)(ramp(2), batch=1),
        ValueError,
        "positionally",
    ),
    "static and donated": (
        lambda: pmap(step, static_broadcasted_argnums=1, donate_argnums=1),
        ValueError,
        "both",
    ),
    "in_axes not a prefix": (
        lambda: pmap(step, in_axes=({"a": (0, 0)}, 0))({"a": ramp(2)}, ramp(2)),
        ValueError,
        r"in_axes.*params\['a'\].*tuple of length 2.*\(2,\)",
    ),
    "in_axes too short": (
        lambda: pmap(step, in_axes=(0,))(ramp(2), ramp(2)),
        ValueError,
        "length 1.*length 2",
    ),
    "out_axes not a prefix": (
        lambda: pmap(identity, out_axes=(0, 0))(ramp(2)),
        ValueError,
        "out_axes",
    ),
    "out_axes too large": (lambda: pmap(identity, out_axes=2)(ramp(2, 2)), ValueError, "-2 to 1"),
    "axes of the wrong type": (lambda: pmap(identity, in_axes="0"), TypeError, "in_axes"),
    "a string argument": (
        lambda: pmap(step, in_axes=(None, 0))({"mode": "train"}, ramp(2)),
        TypeError,
        r"params\['mode'\].*static",
    ),
    "a string result": (lambda: pmap(lambda x: [x, "a"])(ramp(2)), TypeError, r"result\[1\]"),
    "not callable": (lambda: pmap(3), TypeError, "callable"),
    "unbound name": (lambda: pmap(plus_total, "j")(ramp(2)), NameError, "unbound axis name: i"),
    "ordered effect": (
        lambda: pmap(lambda x: jax.debug.print("{}", x, ordered=True))(ramp(2)),
        ValueError,
        "ordered=True",
    ),
    "inner devices": (
        lambda: pmap(pmap(identity, devices=devices(0, 1)))(ramp(2, 2)),
        ValueError,
        "outermost",
    ),
    "python control flow": (
        lambda: pmap(lambda params, batch: 1 if batch > 0 else 2)({}, ramp(2)),
        jax.errors.TracerBoolConversionError,
        "argument batch",
    ),
    "global_arg_shapes": (lambda: pmap(jnp.sin, global_arg_shapes=()), ValueError, "Leave it out"),
}


@pytest.mark.parametrize(("call", "kind", "message"), CASES.values(), ids=CASES)
def test_bad_input_gets_the_legacy_type_and_a_message_with_the_way_out(call, kind, message):
    with pytest.raises(kind, match=None if ON_LEGACY else message):
        call()


@pytest.mark.skipif(ON_LEGACY, reason="the legacy engine aborts the interpreter")
def test_no_rows():
    with pytest.raises(ValueError, match=r"batch.*\(0, 2\).*size 0"):
        pmap(step)((), ramp(0, 2))
