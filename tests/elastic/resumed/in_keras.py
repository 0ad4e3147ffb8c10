import os

import numpy as np
from harness import FOLDER, IS_SECOND, compare

import roundel.keras as hvd
from roundel.keras._compat import is_keras3, keras

hvd.init()
X = np.random.default_rng(hvd.rank()).normal(size=(8, 4)).astype(np.float32)


def build(seed, width=3):
    keras.utils.set_random_seed(seed + hvd.rank())
    layers = [keras.Input((4,)), keras.layers.Dense(width)]
    if is_keras3(keras):  # Keras 2 draws from TensorFlow's generator, which has no variables.
        layers.append(keras.layers.Dropout(0.5, seed=hvd.rank()))
    model = keras.Sequential([*layers, keras.layers.Dense(4)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse", jit_compile=False)
    return hvd.elastic.KerasState(model, step=0, epoch=0)


def advance(state):
    callbacks = [hvd.elastic.UpdateEpochStateCallback(state)]
    if state.step != 3:  # The step that is to be lost.
        callbacks.append(hvd.elastic.CommitStateCallback(state))
    if state.epoch == 1:
        state.optimizer.learning_rate.assign(0.03)
    state.model.fit(X, X, batch_size=4, shuffle=False, verbose=0, callbacks=callbacks)


def weights(state):
    return [*state.model.get_weights(), state.epoch]


message = r"kernel.* is float32\[4, 3\] in the checkpoint"
compare(hvd, "keras", build, advance, weights, lambda: build(0, 5), message)


@hvd.elastic.run
def finish(state):
    """The commit comes first, so it sees the counts of before the epoch's end."""
    assert (state.epoch, state.batch) == ((2, 0) if IS_SECOND else (0, 0))
    callbacks = [
        hvd.elastic.CommitStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
    ]
    if state.epoch < 2:
        state.model.fit(X, X, batch_size=4, epochs=2, verbose=0, callbacks=callbacks)


os.environ["ROUNDEL_CHECKPOINT_DIR"] = str(FOLDER / "finished")
finish(hvd.elastic.KerasState(build(0).model, epoch=0, batch=0))
