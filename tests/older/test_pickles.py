"""Pickles that older releases wrote. `python -m tests.older.test_pickles` writes this JAX's."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.example_libraries import optimizers
from jax.sharding import PartitionSpec

from pmap_compat._jax import VERSION

FOLDER = Path(__file__).with_name("pickles")


def state():
    weights = jax.pmap(jnp.negative)(np.arange(4, dtype=np.float32).reshape(2, 2))
    keys = jax.pmap(jax.random.key)(np.arange(2))
    return {
        "arrays": [weights, weights.astype(jnp.bfloat16), jnp.asarray(1.0)],
        "keys": [
            keys,
            jax.device_get(keys),
            jax.vmap(lambda s: jax.random.key(s, impl="rbg"))(np.arange(2)),
        ],
        "optimizer": optimizers.adam(0.1)[0]({"w": weights}),
        "struct": jax.ShapeDtypeStruct((2, 3), np.float32),
        "spec": PartitionSpec("data", None),
        "structure": jax.tree_util.tree_structure({"a": [1, None]}),
    }


def described(state):
    def draw(key):
        return jax.random.poisson(key, 3.0) if "fry" in str(key.dtype) else jax.random.bits(key)

    arrays = jax.tree_util.tree_leaves([state["arrays"], state["optimizer"]])
    return (
        [(x.dtype, x.weak_type, (x + 1).tolist()) for x in arrays],
        [(keys.dtype, jax.pmap(draw)(keys).tolist()) for keys in state["keys"]],
        jax.eval_shape(jnp.sin, state["struct"]).shape,
        *(state["struct"], state["spec"], state["structure"]),
    )


@pytest.mark.skipif(VERSION < (0, 10, 2), reason="this JAX has its own `jax._src.prng`")
@pytest.mark.parametrize("file", sorted(FOLDER.glob("*.pickle")), ids=lambda file: file.stem)
def test_old_state_loads_works_and_can_be_saved_again(written_for, file):
    written_for(file.stem)
    loaded = pickle.loads(file.read_bytes())
    assert described(loaded) == described(pickle.loads(pickle.dumps(loaded))) == described(state())


if __name__ == "__main__":
    (FOLDER / f"{jax.__version__}.pickle").write_bytes(pickle.dumps(state()))
