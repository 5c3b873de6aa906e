"""Short pmap programs on released libraries, written as their users wrote them in 2024.

`python -m tests.libraries.programs NAME` prints one program's answer as JSON. Nothing here knows
of pmap_compat, and the same text runs on the old JAX and on today's.
"""

import functools
import json
import pickle
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

N = 4
X = np.sin(np.arange(N * 6, dtype=np.float32)).reshape(N, 2, 3)
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def keys(seed=0):
    return random.split(random.PRNGKey(seed), N)


def replicated(tree):
    return jax.device_put_replicated(tree, jax.local_devices())


def descend(loss, params, steps=3):
    """Data-parallel gradient descent on `loss(params, x, key)`."""

    @functools.partial(jax.pmap, axis_name="i")
    def step(params, x, key):
        grads = lax.pmean(jax.grad(loss)(params, x, key), "i")
        return jax.tree_util.tree_map(lambda p, g: p - 0.1 * g, params, grads)

    params = replicated(params)
    for seed in range(steps):
        params = step(params, X, keys(seed))
    return params


@program
def flax_linen():
    import flax.linen as nn
    from flax import jax_utils

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.remat(nn.Dense)(4)(x)
            x = nn.Dropout(0.3, deterministic=False)(nn.jit(nn.LayerNorm)()(x))
            x = nn.SelfAttention(num_heads=2)(x)
            return nn.RNN(nn.GRUCell(2))(x[None])

    def loss(params, x, key):
        return jnp.mean(Model().apply(params, x, rngs={"dropout": key}) ** 2)

    params = jax.jit(Model().init)({"params": keys()[0], "dropout": keys()[1]}, X[0])
    return jax_utils.unreplicate(descend(loss, params, steps=2))


@program
def flax_nnx():
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(3, 2, rngs=rngs)
            self.scale = nnx.Param(jnp.full(2, 0.5))

        def __call__(self, x):
            return self.linear(x) * self.scale

    graph, state = nnx.split(Model(nnx.Rngs(0)))
    trained = descend(lambda state, x, key: jnp.sum(nnx.merge(graph, state)(x) ** 2), state)
    model = nnx.merge(graph, jax.tree_util.tree_map(lambda x: x[0], trained))
    return nnx.jit(lambda model, x: model(x))(model, X[0])


@program
def orbax():
    import orbax.checkpoint as ocp
    from flax.training import checkpoints

    state = {"all": jax.pmap(jnp.cos)(X), "first": jax.pmap(jnp.sin)(X)[0], "step": 3}
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save_checkpoint(f"{folder}/flax", state, 1)
        by_flax = checkpoints.restore_checkpoint(f"{folder}/flax", state)
        arrays = {"first": state["first"]}
        with ocp.CheckpointManager(f"{folder}/orbax") as manager:
            manager.save(1, args=ocp.args.StandardSave(arrays))
            manager.wait_until_finished()
            by_orbax = manager.restore(1, args=ocp.args.StandardRestore(arrays))
    return jax.pmap(jnp.exp)(by_flax["all"]), by_orbax, by_flax["step"]


@program
def haiku():
    import haiku as hk

    def forward(x):
        x = hk.dropout(hk.next_rng_key(), 0.2, hk.remat(hk.nets.MLP([4, 3]))(x))
        core = hk.LSTM(2)
        return hk.dynamic_unroll(core, x, core.initial_state(None))[0]

    net = hk.transform(forward)
    params = jax.jit(net.init)(keys()[0], X[0])
    return descend(lambda params, x, key: jnp.sum(net.apply(params, key, x) ** 2), params)


@program
def equinox():
    import equinox as eqx

    @eqx.filter_pmap(in_axes=(None, 0), out_axes=None, axis_name="i")
    def step(model, x):
        x = eqx.error_if(x, jnp.isnan(x).any(), "NaN in the batch")
        grads = eqx.filter_grad(lambda m: jnp.sum(eqx.filter_vmap(m)(x) ** 2))(model)
        return eqx.apply_updates(model, jax.tree_util.tree_map(jnp.negative, lax.pmean(grads, "i")))

    model = step(step(eqx.nn.MLP(3, 1, 4, 1, key=keys()[0]), X), X)
    return eqx.filter(model, eqx.is_array)


@program
def optax():
    import optax

    noisy = optax.chain(optax.add_noise(0.1, 0.5, 0), optax.clip_by_global_norm(1.0))
    schedule = optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 9)
    optimizer = optax.apply_if_finite(optax.chain(noisy, optax.adamw(schedule)), 2)

    @functools.partial(jax.pmap, axis_name="i", donate_argnums=(0, 1))
    def step(w, state, x):
        def loss(w):
            return optax.softmax_cross_entropy_with_integer_labels(x * w, jnp.arange(2)).mean()

        updates, state = optimizer.update(lax.pmean(jax.grad(loss)(w), "i"), state, w)
        return optax.apply_updates(w, updates), state

    w = replicated(jnp.ones(3))
    state = jax.pmap(optimizer.init)(w)
    for _ in range(3):
        w, state = pickle.loads(pickle.dumps(step(w, state, X)))
    return w


@program
def chex():
    import chex

    @jax.pmap
    @chex.assert_max_traces(n=1)
    def double(x):
        chex.assert_shape(x, (2, 3))
        return 2 * x

    doubled = double(double(X))
    chex.assert_tree_is_sharded(doubled, devices=jax.local_devices())
    with chex.fake_pmap():
        return doubled, jax.pmap(lambda x: lax.psum(x, "i"), axis_name="i")(X)


@program
def distrax():
    import distrax

    def loss(w, x, key):
        squashed = distrax.Transformed(distrax.Normal(x * w, 1.0), distrax.Tanh())
        return squashed.log_prob(lax.stop_gradient(0.9 * squashed.sample(seed=key))).mean()

    return descend(loss, jnp.ones(3))


@program
def rlax():
    import rlax

    def loss(w, x, key):
        q = x * w
        actions = rlax.epsilon_greedy(0.5).sample(key, q)
        error = rlax.q_learning(q[0], actions[0], 1.0, 0.9, q[1])
        returns = rlax.lambda_returns(x[0], jnp.full(3, 0.9), q[1], 0.8)
        return rlax.l2_loss(error) + rlax.huber_loss(returns).sum()

    return descend(loss, jnp.ones(3))


@program
def tensorflow_probability():
    from tensorflow_probability.substrates import jax as tfp

    def chain(key):
        target = tfp.distributions.MultivariateNormalDiag(jnp.zeros(2), jnp.array([1.0, 2.0]))
        kernel = tfp.mcmc.HamiltonianMonteCarlo(target.log_prob, 0.3, 3)
        return tfp.mcmc.sample_chain(5, jnp.ones(2), kernel=kernel, trace_fn=None, seed=key)

    return jax.pmap(chain)(keys())


@program
def numpyro():
    import numpyro
    from numpyro import distributions, infer

    def model(y=None):
        mean = numpyro.sample("mean", distributions.Normal(0.0, 1.0))
        with numpyro.plate("data", 3):
            numpyro.sample("y", distributions.Normal(mean, 1.0), obs=y)

    kernel = infer.NUTS(model, step_size=0.3, adapt_step_size=False)
    chains = infer.MCMC(kernel, num_warmup=2, num_samples=4, num_chains=N, progress_bar=False)
    chains.run(random.PRNGKey(0), X[0, 0])
    guide = infer.autoguide.AutoNormal(model)
    svi = infer.SVI(model, guide, numpyro.optim.Adam(0.1), infer.TraceGraph_ELBO())
    fit = jax.pmap(lambda key, y: svi.run(key, 3, y, progress_bar=False).params)(keys(), X[:, 0])
    return chains.get_samples(group_by_chain=True), fit


@program
def blackjax():
    import blackjax

    nuts = blackjax.nuts(lambda x: -jnp.sum(x**2) / 2, 0.4, jnp.ones(3))

    def chain(key, start):
        def step(state, key):
            state, _ = nuts.step(key, state)
            return state, state.position

        return lax.scan(step, nuts.init(start), random.split(key, 4))[1]

    return jax.pmap(chain)(keys(), X[:, 0])


@program
def jaxopt():
    import jaxopt

    def fit(penalty, x):
        solver = jaxopt.LBFGS(lambda w, c: jnp.sum((x @ w - 1) ** 2) + c * w @ w, maxiter=30)
        return solver.run(jnp.zeros(3), penalty).params.sum()

    return jax.pmap(jax.value_and_grad(fit), in_axes=(None, 0))(0.5, X)


@program
def evosax():
    import evosax

    if hasattr(evosax, "OpenES"):
        strategy = evosax.OpenES(popsize=2 * N, num_dims=3, n_devices=1)
        params = strategy.default_params
        state = strategy.initialize(keys()[0], params)
        tell = lambda key, *args: strategy.tell(*args)  # noqa: E731
    else:
        from evosax.algorithms import Open_ES

        strategy = Open_ES(population_size=2 * N, solution=jnp.zeros(3))
        params = strategy.default_params
        state = strategy.init(keys()[0], jnp.zeros(3), params)
        tell = lambda *args: strategy.tell(*args)[0]  # noqa: E731
    evaluate = jax.pmap(lambda members: jnp.sum((members - 1) ** 2, -1))
    for key in keys(1):
        members, state = strategy.ask(key, state, params)
        state = tell(key, members, evaluate(members.reshape(N, 2, 3)).ravel(), state, params)
    return state.mean


@program
def brax():
    from brax import envs
    from brax.training.agents.ppo import train

    sizes = {"num_envs": N, "batch_size": N, "num_minibatches": 1, "num_eval_envs": 2}
    lengths = {"num_timesteps": 32, "episode_length": 4, "unroll_length": 2}
    _, params, metrics = train.train(envs.get_environment("fast"), **sizes, **lengths)
    return params[0].mean, metrics["eval/episode_reward"], params[1]["params"]["hidden_0"]["kernel"]


@program
def gymnax():
    import gymnax

    env, params = gymnax.make("CartPole-v1")

    def rollout(key):
        def step(state, key):
            action = env.action_space(params).sample(key)
            observation, state, *_ = env.step(key, state, action, params)
            return state, observation

        return lax.scan(step, env.reset(key, params)[1], random.split(key, 5))[1]

    return jax.pmap(rollout)(keys())


@program
def mctx_on_pgx():
    import mctx
    import pgx

    env = pgx.make("tic_tac_toe")

    def expand(params, key, action, state):
        state = jax.vmap(env.step)(state, action)
        zeros, logits = jnp.zeros(2), jnp.log(state.legal_action_mask + 1e-6)
        return mctx.RecurrentFnOutput(
            reward=state.rewards[:, 0], discount=zeros - 1, prior_logits=logits, value=zeros
        ), state

    def search(key):
        state = jax.vmap(env.init)(random.split(key, 2))
        root = mctx.RootFnOutput(
            prior_logits=jnp.zeros((2, 9)), value=jnp.zeros(2), embedding=state
        )
        return mctx.gumbel_muzero_policy((), key, root, expand, 4).action

    return jax.pmap(search)(keys())


@program
def jraph():
    import jraph

    def loss(w, x, key):
        edges = {"senders": jnp.array([0, 1]), "receivers": jnp.array([1, 0]), "edges": None}
        counts = {"n_node": jnp.array([2]), "n_edge": jnp.array([2])}
        graph = jraph.GraphsTuple(nodes=x, globals=None, **edges, **counts)
        return jnp.sum(jraph.GraphConvolution(lambda nodes: nodes * w)(graph).nodes ** 2)

    return descend(loss, jnp.ones(3))


@program
def lineax():
    import lineax

    def solve(x):
        return lineax.linear_solve(lineax.MatrixLinearOperator(x.T @ x + jnp.eye(3)), x[0]).value

    return jax.pmap(solve)(X)


@program
def diffrax():
    import diffrax

    def solve(y0):
        term = diffrax.ODETerm(lambda t, y, args: -y)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.25, y0).ys

    return jax.pmap(solve)(X)


@program
def kfac_jax():
    import kfac_jax

    def loss(params, x):
        out = x @ params["w"] + params["b"]
        kfac_jax.register_squared_error_loss(out, jnp.ones_like(out))
        return jnp.mean((out - 1) ** 2)

    optimizer = kfac_jax.Optimizer(
        jax.value_and_grad(loss),
        l2_reg=0.0,
        multi_device=True,
        pmap_axis_name="i",
        num_burnin_steps=0,
    )
    params = replicated({"w": jnp.ones((3, 2)), "b": jnp.zeros(2)})
    knobs = replicated({"learning_rate": 0.1, "momentum": 0.0, "damping": 1.0})
    state = optimizer.init(params, keys(), X)
    return optimizer.step(params, state, keys(), batch=X, global_step_int=0, **knobs)[0]


def summary(tree):
    """For each array, its shape and a sum in which each element has a weight of its own."""
    arrays = [np.asarray(leaf, np.float64) for leaf in jax.tree_util.tree_leaves(tree)]
    return [
        [list(x.shape), float(f"{np.abs(x).ravel() @ np.linspace(1, 2, x.size):.6g}")]
        for x in arrays
    ]


if __name__ == "__main__":
    print(json.dumps(summary(PROGRAMS[sys.argv[1]]())))
