"""The optimizer on several ranks against plain optax on the whole batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import roundel
import roundel.jax as rd

rd.init()
BATCHES = np.random.default_rng(0).normal(size=(6, 12, 4)).astype(np.float32)
# Clipping shows whether the reduction comes first.
CLIPPED_ADAM = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.05))


def initial(seed=0):
    weights = np.random.default_rng(seed).normal(size=(3, 2)).astype(np.float32)
    return {"weights": weights, "bias": np.full(2, seed, np.float32)}


def loss(params, batch):
    hidden = jnp.tanh(batch[:, :3] @ params["weights"] + params["bias"])
    return jnp.mean((hidden.sum(axis=1) - batch[:, 3]) ** 2)


def train(optimizer, batches, params):
    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params


def alone(passes=1):
    return train(CLIPPED_ADAM, BATCHES.reshape(-1, 12 * passes, 4), initial())


def together(**options):
    params = rd.broadcast_parameters(initial(rd.rank()), root_rank=0)
    shards = [roundel.shard(batch) for batch in BATCHES]
    return train(rd.DistributedOptimizer(CLIPPED_ADAM, **options), shards, params)


def matches(params, expected):
    for name, value in params.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5)
        assert len(set(rd.allgather_object(value.tobytes()))) == 1


def check_matches_one_process():
    matches(together(), alone())


def check_accumulation_matches_larger_batches():
    matches(together(backward_passes_per_step=3, average_aggregated_gradients=True), alone(3))
