"""Training with `fit`, compared with one process. Keras 3 on each back end, and Keras 2."""

import numpy as np
import pytest
from keras_support import (
    BATCH,
    RANK,
    SIZE,
    apply,
    assert_close,
    assert_trained_as,
    clipping_adam,
    compiled,
    dataset,
    everyones_stderr,
    fit,
    fit_shard,
    join,
    keras,
    make_model,
    policy,
    ranks_agree,
    shared_folder,
    to_numpy,
    train_alone,
    values,
)

import roundel.keras as hvd
from roundel.core.operations import barrier

Broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback


def check_different_seeds_and_shards_train_as_one_process_that_clips_the_mean():
    x, y = dataset(4)
    model = compiled(make_model(seed=RANK), hvd.DistributedOptimizer(clipping_adam()))
    with everyones_stderr() as stderr:
        fit_shard(model, x, y, callbacks=[Broadcast(0)])
    assert_trained_as(model, train_alone(make_model(), clipping_adam(), x, y))
    assert ranks_agree(values(model.optimizer.variables))
    assert "diverged" not in "".join(stderr)


def check_a_model_without_input_that_runs_several_steps_at_once():
    x, y = dataset(4)
    model = make_model(seed=(RANK + 1) % SIZE, with_input=False)
    compiled(model, hvd.DistributedOptimizer("adam"), steps_per_execution=4)
    with everyones_stderr() as stderr:
        fit_shard(model, x, y, callbacks=[Broadcast(SIZE - 1)])
    assert_trained_as(model, train_alone(make_model(), "adam", x, y))
    assert "diverged" not in "".join(stderr)


def check_accumulation_trains_as_larger_batches_and_the_file_is_plain():
    x, y = dataset(6)
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(0.1, momentum=0.9),
        backward_passes_per_step=3,
        average_aggregated_gradients=True,
    )
    model = compiled(make_model(seed=RANK), optimizer)
    fit_shard(model, x, y, callbacks=[Broadcast(0)])
    plain = keras.optimizers.SGD(0.1, momentum=0.9)
    assert_trained_as(model, train_alone(make_model(), plain, x, y, 3 * BATCH * SIZE))
    assert to_numpy(optimizer.iterations) == 6
    with shared_folder() as folder:
        model.save(folder / f"{RANK}.keras")
        loaded = keras.models.load_model(folder / f"{RANK}.keras")
    assert to_numpy(loaded.optimizer.iterations) == 6
    assert_close(values(loaded.optimizer.variables)[1:], values(plain.variables)[1:])


def loss_scale(optimizer):
    name = "dynamic_scale" if hasattr(optimizer, "dynamic_scale") else "loss_scale"
    return float(to_numpy(getattr(optimizer, name)))


def overflow_on_the_last_rank(optimizer, passes):
    """Steps 1 and 3 are fine. In step 2, the first pass overflows on one rank."""
    x, y = (column[RANK::SIZE] * 0.01 for column in dataset(3 * passes))
    if RANK == SIZE - 1:
        y[BATCH * passes] = 1e4
    with policy("mixed_float16"):
        model = compiled(make_model(), optimizer)
    history = []

    class Record(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            history.append((self.model.get_weights()[-1].copy(), loss_scale(self.model.optimizer)))

    fit(model, x, y, callbacks=[Record()])
    assert ranks_agree([part for step in history for part in step] + model.get_weights())
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert (history[0][1], history[-1][1]) == (2**15, 2**14)
    return [bias for bias, _ in history]


def check_one_rank_overflows_under_the_loss_scaling_that_compile_adds():
    first, second, third = overflow_on_the_last_rank(hvd.DistributedOptimizer("sgd"), passes=1)
    assert first.any()
    assert (second == first).all()
    assert (third != second).all()


def check_one_rank_overflows_in_a_wrapped_loss_scale_optimizer_that_accumulates():
    scaler = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD())
    optimizer = hvd.DistributedOptimizer(scaler, backward_passes_per_step=2)
    biases = overflow_on_the_last_rank(optimizer, passes=2)
    assert not biases[0].any()
    assert biases[1].any()
    assert (biases[3] == biases[1]).all()
    assert (biases[5] != biases[1]).all()


def check_mixed_bfloat16():
    x, y = dataset(3)
    with policy("mixed_bfloat16"):
        model = compiled(make_model(), hvd.DistributedOptimizer(keras.optimizers.SGD(0.2)))
    fit_shard(model, x, y)
    assert_trained_as(model, train_alone(make_model(), keras.optimizers.SGD(0.2), x, y), 0.01)
    assert np.abs(model.get_weights()[2] - make_model().get_weights()[2]).max() > 0.05


def embedding_model(optimizer):
    layers = keras.layers
    table = layers.Embedding(10, 2, embeddings_initializer=keras.initializers.Constant(0.5))
    model = keras.Sequential([keras.Input((1,), dtype="int32"), table, layers.Flatten()])
    return compiled(model, optimizer)


def check_a_rank_joins_while_the_others_exchange_embedding_gradients():
    steps, last = 5, SIZE - 1
    ids = np.random.default_rng(0).integers(10, size=(steps, SIZE, BATCH)).astype("int32")
    own = ids[: 1 if last == RANK else steps, RANK].reshape(-1, 1)
    model = embedding_model(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)))
    fit(model, own, np.zeros((len(own), 2), "float32"))
    join()

    expected = np.full((10, 2), 0.5)
    for step in range(len(own) // BATCH):
        rows = ids[step, : SIZE if step == 0 else last].ravel()
        expected *= 1 - np.bincount(rows, minlength=10)[:, None] / (BATCH * SIZE)
    assert_close(model.get_weights(), [expected])


def check_ranks_that_drift_apart_get_one_warning():
    x, y = dataset(6)
    head = keras.layers.Dense(2, kernel_initializer="ones", name="head")
    model = keras.Sequential([keras.Input((3,)), head])
    head.bias.assign([RANK, 0.0])
    compiled(model, hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)))
    with everyones_stderr() as stderr:
        fit_shard(model, x, y)
        model.get_weights()
        barrier()
    (warning,) = (line for line in "".join(stderr).splitlines() if "diverged" in line)
    assert "head/bias" in warning


def check_a_model_that_differs_is_named_on_every_rank():
    def broadcast(model):
        callback = Broadcast(0)
        callback.set_model(model)
        callback.on_batch_end(0)

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2 + RANK, name="head")])
    weights = model.trainable_weights
    named = r"head/kernel.*\(3, 3\)"
    with pytest.raises(hvd.HorovodInternalError, match=named):
        broadcast(model)
    with pytest.raises(Exception, match=named):  # Each framework has its own type.
        apply(hvd.DistributedOptimizer("sgd"), values(weights), weights)
    without_weights = keras.Sequential([keras.Input((3,)), keras.layers.Flatten()])
    broadcast(without_weights)
    with pytest.raises(hvd.HorovodInternalError, match="0 tensors"):
        broadcast(model if RANK else without_weights)
