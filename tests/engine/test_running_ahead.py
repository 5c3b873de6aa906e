"""A loop that never reads a result must not deadlock the CPU runtime, as it can before JAX 0.12."""

import pytest

from tests.support import needs_our_engine, run_python

pytestmark = needs_our_engine

LOOP = """
import faulthandler, os
os.environ["PJRT_NPROC"] = "1"  # One thread per device, on any machine.
import jax, numpy as np
from pmap_compat import pmap

def work(x):
    return jax.numpy.linalg.matrix_power(x, 8)

def averaged(tree):
    return jax.tree.map(lambda x: jax.lax.pmean(work(x), "i"), tree)

def eyes(*rows):
    return np.tile(np.eye(128, dtype=np.float32), (*rows, 1, 1))

step, state, steps = {}
faulthandler.dump_traceback_later(60, exit=True)
for _ in range(steps):
    state = step(state)
print(all(np.array_equal(x, eyes(*x.shape[:-2])) for x in jax.tree.leaves(state)))
"""
LOOPS = {
    "donated": 'pmap(averaged, "i", donate_argnums=0), eyes(8), 400',
    "compiled": 'pmap(averaged, "i").lower(eyes(8)).compile(), eyes(8), 400',
    "nested": "pmap(pmap(work)), eyes(2, 4), 400",
    "padded": "pmap(work, oversubscribe=True), eyes(9), 400",
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_loop_that_reads_no_result_ends(loop):
    assert run_python("-c", LOOP.format(loop)).stdout == "True\n"
