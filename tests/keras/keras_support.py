"""What the Keras checks share. They run on Keras 3 with each back end, and on Keras 2."""

import contextlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from roundel.core.objects import allgather_object, broadcast_object
from roundel.core.operations import barrier

if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
    sys.modules["tensorflow"] = None  # As if it were not installed.

hvd = importlib.import_module("roundel.keras")
keras = importlib.import_module("tf_keras" if os.environ.get("TF_USE_LEGACY_KERAS") else "keras")
IS_KERAS3 = hasattr(keras, "ops")
BACKEND = keras.backend.backend()

join = importlib.import_module(f"roundel.{BACKEND}").join

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
BATCH = 4  # On each rank.


def dataset(steps, seed=0, outputs=2):
    """Inputs and targets for `steps` whole batches."""
    random = np.random.default_rng(seed)
    rows = steps * BATCH * SIZE
    return (
        random.normal(size=(rows, 3)).astype("float32"),
        random.normal(size=(rows, outputs)).astype("float32"),
    )


def seeded(seed):
    return keras.initializers.RandomNormal(stddev=0.5, seed=seed + 1)


def make_model(seed=0, with_input=True):
    layers = [
        keras.layers.Dense(5, activation="tanh", kernel_initializer=seeded(seed)),
        keras.layers.Dense(2, kernel_initializer=seeded(seed + 100)),
    ]
    return keras.Sequential([keras.Input((3,)), *layers] if with_input else layers)


def clipping_adam():
    return keras.optimizers.Adam(0.05, global_clipnorm=0.1)


def compiled(model, optimizer, **options):
    model.compile(optimizer=optimizer, loss=keras.losses.MeanSquaredError(), **options)
    return model


def fit(model, x, y, batch_size=BATCH, **options):
    return model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0, **options)


def fit_shard(model, x, y, **options):
    return fit(model, x[RANK::SIZE], y[RANK::SIZE], **options)


def train_alone(model, optimizer, x, y, batch_size=BATCH * SIZE):
    """The reference: plain Keras on the whole batches. Without a graph, it starts soonest."""
    compiled(model, optimizer, run_eagerly=BACKEND == "tensorflow")
    for start in range(0, len(x), batch_size):
        model.train_on_batch(x[start : start + batch_size], y[start : start + batch_size])
    return model


def to_numpy(value):
    return np.array(keras.ops.convert_to_numpy(value) if IS_KERAS3 else value)


def values(variables):
    return [to_numpy(variable) for variable in (variables() if callable(variables) else variables)]


def variable(value):
    value = np.array(value, "float32")
    return keras.Variable(value) if IS_KERAS3 else keras.backend.variable(value)


def tensor(value, dtype="float32"):
    value = np.array(value, "float32")
    if IS_KERAS3:
        return keras.ops.cast(keras.ops.convert_to_tensor(value), dtype)
    return keras.backend.cast(keras.backend.constant(value), dtype)


def apply(optimizer, gradients, variables):
    gradients = list(map(tensor, gradients))
    if BACKEND != "jax" or not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return
    # On JAX, Keras scales the loss only statelessly.
    if not optimizer.built:
        optimizer.build(variables)
    weights, state = optimizer.stateless_apply(
        values(optimizer.variables), gradients, values(variables)
    )
    for each, value in zip(variables + optimizer.variables, weights + state, strict=True):
        each.assign(value)


def assert_close(ours, expected, tolerance=1e-5):
    for one, other in zip(ours, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


def ranks_agree(arrays):
    """To the bit."""
    everyone = allgather_object([np.asarray(array).tobytes() for array in arrays])
    return all(theirs == everyone[0] for theirs in everyone)


def assert_trained_as(model, reference, tolerance=1e-5):
    assert_close(model.get_weights(), reference.get_weights(), tolerance)
    assert ranks_agree(model.get_weights())


@contextlib.contextmanager
def policy(name):
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(broadcast_object(folder))
        barrier()


@contextlib.contextmanager
def everyones_stderr():
    """Yields a list that gets, on leaving, what each rank wrote, the engine included."""
    texts = []
    with tempfile.TemporaryFile("w+") as file:
        usual = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield texts
            barrier()
        finally:
            os.dup2(usual, 2)
            os.close(usual)
        file.seek(0)
        texts += allgather_object(file.read())
