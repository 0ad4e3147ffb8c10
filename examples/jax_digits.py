"""Trains a small network on scikit-learn's digits with JAX and optax.

Run it with: roundel run -np 2 python examples/jax_digits.py
"""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import roundel
import roundel.jax as rd

EPOCHS = 20
BATCH_SIZE = 32  # Per rank.
TEST_IMAGES = 360


def init_params(seed):
    generator = np.random.default_rng(seed)

    def layer(inputs, outputs):
        weights = generator.normal(scale=np.sqrt(2 / inputs), size=(inputs, outputs))
        return {"weights": weights.astype(np.float32), "bias": np.zeros(outputs, np.float32)}

    return {"hidden": layer(64, 128), "output": layer(128, 10)}


@jax.jit
def predict(params, images):
    hidden = jax.nn.relu(images @ params["hidden"]["weights"] + params["hidden"]["bias"])
    return hidden @ params["output"]["weights"] + params["output"]["bias"]


def loss_of(params, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, images), labels).mean()


def main():
    rd.init()
    rd.use_device()
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    # Every rank has the same seed, so that all shuffle alike and their shards don't overlap.
    generator = np.random.default_rng(0)
    test, train = np.split(generator.permutation(len(images)), [TEST_IMAGES])

    optimizer = rd.DistributedOptimizer(optax.adam(1e-2))
    params = rd.broadcast_parameters(init_params(seed=rd.rank()), root_rank=0)
    state = optimizer.init(params)

    @jax.jit
    def step(params, state, images, labels):
        loss, gradients = jax.value_and_grad(loss_of)(params, images, labels)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, rd.allreduce(loss)

    for epoch in range(1, EPOCHS + 1):
        mine = roundel.shard(generator.permutation(train))
        for start in range(0, len(mine) - BATCH_SIZE + 1, BATCH_SIZE):
            batch = mine[start : start + BATCH_SIZE]
            params, state, loss = step(params, state, images[batch], labels[batch])
        if rd.rank() == 0 and epoch % 5 == 0:
            print(f"epoch {epoch}: loss {loss:.4f}")

    mine = roundel.shard(test, even=False)
    hits = np.asarray(predict(params, images[mine])).argmax(axis=1) == labels[mine]
    accuracy = int(rd.allreduce(hits.sum(), op=rd.Sum)) / len(test)
    if rd.rank() == 0:
        print(f"test accuracy {accuracy:.2f}")


if __name__ == "__main__":
    main()
