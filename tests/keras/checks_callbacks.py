"""The callbacks and the elastic state. Keras 3 on each back end, and Keras 2."""

import contextlib
import io

import numpy as np
import pytest
from keras_support import (
    BACKEND,
    IS_KERAS3,
    RANK,
    SIZE,
    apply,
    assert_close,
    compiled,
    dataset,
    fit,
    fit_shard,
    keras,
    make_model,
    ranks_agree,
    shared_folder,
    to_numpy,
    values,
)

import horovod.keras.callbacks
import roundel.keras as hvd
from roundel.core.objects import allgather_object

callbacks = hvd.callbacks


class Record(keras.callbacks.Callback):
    """Keeps `read(model)` from the start of each batch."""

    def __init__(self, read):
        super().__init__()
        self.read, self.seen = read, []

    def on_train_batch_begin(self, batch, logs=None):
        self.seen.append(self.read(self.model))


def quick_model(optimizer, seed=0):
    optimizer = hvd.DistributedOptimizer(optimizer)
    return compiled(make_model(seed), optimizer, run_eagerly=BACKEND == "tensorflow")


def check_the_broadcast_leaves_local_variables_their_slots_and_the_seeds():
    own = keras.layers.Dense(3 + RANK)
    layers = [keras.layers.Dropout(0.5, seed=RANK), keras.layers.BatchNormalization(), own]
    model = compiled(keras.Sequential([keras.Input((3,)), *layers]), keras.optimizers.Adam())
    apply(
        model.optimizer,
        [np.full(w.shape, RANK) for w in model.trainable_weights],
        model.trainable_weights,
    )
    layers[1].moving_mean.assign(np.full(3, RANK, "float32"))
    before = own.get_weights()
    callback = callbacks.BroadcastGlobalVariablesCallback(1, local_variables=own.kernel)
    callback.register_local_var(own.bias)
    callback.set_model(model)
    callback.on_batch_end(0)
    assert ranks_agree(layers[1].get_weights())
    assert_close([to_numpy(layers[1].moving_mean)], [1])
    assert_close(own.get_weights(), before, 0)
    if IS_KERAS3:
        assert not ranks_agree(values(layers[0].variables))

    layers[1].moving_mean.assign(np.full(3, RANK, "float32"))
    callback.on_batch_begin(1)
    callback.on_batch_end(1)
    assert not ranks_agree(layers[1].get_weights())
    with pytest.raises(ValueError, match="must be a variable"):
        callbacks.BroadcastGlobalVariablesCallback(0, local_variables=[own])


def check_metrics_are_averaged_for_later_callbacks_and_the_history():
    class Report(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.loss = logs["loss"]
            logs.update(rank=RANK, pair=np.array([RANK, 1]), text="left alone")
            if RANK == 1:
                logs["only here"] = 7.0

    report = Report()
    both = [report, callbacks.MetricAverageCallback()]
    history = fit_shard(quick_model("sgd"), *dataset(1), callbacks=both).history
    middle = (SIZE - 1) / 2
    assert_close(history["loss"], [np.mean(allgather_object(report.loss))])
    assert_close(history["rank"] + history["pair"], [middle, [middle, 1]])
    assert history["text"] == ["left alone"]
    assert history.get("only here") == ([7] if RANK == 1 else None)


def check_warmup_then_a_staircase_then_a_smooth_schedule():
    rates = Record(lambda model: float(to_numpy(model.optimizer.learning_rate)))
    schedules = [
        callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2, verbose=1),
        callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=2, end_epoch=4),
        callbacks.LearningRateScheduleCallback(0.1, lambda e: 1 / e, 4, staircase=False),
    ]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        history = fit_shard(
            quick_model("sgd"), *dataset(2), epochs=5, callbacks=[*schedules, rates]
        )
    warmup = [(1 + step * (SIZE - 1) / 4) / SIZE for step in (1, 2, 3, 4)]
    expected = 0.1 * np.array([*warmup, 1, 1, 0.5, 0.5, 1 / 4, 1 / 4.5])
    assert_close(rates.seen, expected)
    assert_close(history.history["lr"], expected[1::2])
    assert output.getvalue().count("Epoch 2: the learning rate warmup") == (RANK == 0)


def momentum_steps(optimizer, correction):
    """The steps for a gradient of 1, with a learning rate of 1, 2, 2 and a momentum of 0.5."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(hvd.DistributedOptimizer(optimizer), loss=lambda _, predicted: predicted)
    weights = Record(lambda model: model.get_weights()[0].item())
    schedule = callbacks.LearningRateScheduleCallback(
        1.0, lambda epoch: min(epoch + 1, 2), momentum_correction=correction
    )
    ones = np.ones((1, 1), "float32")
    fit(model, ones, ones, epochs=4, callbacks=[schedule, weights])
    return -np.diff(weights.seen)


def check_momentum_correction():
    assert_close(momentum_steps(keras.optimizers.SGD(1.0, 0.5), False), [1, 2.5, 3.25])
    assert_close(momentum_steps(keras.optimizers.SGD(1.0, 0.5), True), [1, 3, 3.5])
    if not IS_KERAS3:
        assert_close(momentum_steps(keras.optimizers.legacy.SGD(1.0, 0.5), True), [1, 3, 3.5])


def check_schedules_that_cannot_work_say_why():
    with pytest.raises(ValueError, match="initial_lr"):
        callbacks.LearningRateScheduleCallback(None, 0.5)
    decay = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)
    for rate, cause in ((0.1, "steps_per_epoch"), (decay, "not a schedule")):
        callback = callbacks.LearningRateWarmupCallback(0.1)
        callback.set_model(quick_model(keras.optimizers.SGD(rate)))
        callback.set_params({"steps": None})
        with pytest.raises(ValueError, match=cause):
            callback.on_train_begin()


def check_the_best_model_checkpoint():
    callback, model = horovod.keras.callbacks.BestModelCheckpoint("loss"), quick_model("sgd")
    callback.set_model(model)
    with pytest.raises(ValueError, match="filepath"):
        callback.on_train_begin()
    with shared_folder() as folder:
        callback.filepath = str(folder / f"{RANK}.keras")
        for epoch, loss in enumerate((2.0, 1.0, 3.0)):
            model.layers[-1].bias.assign([loss, loss])
            callback.on_epoch_end(epoch, {"loss": loss})
        assert keras.models.load_model(callback.filepath).get_weights()[-1].tolist() == [1, 1]


def snapshot(model):
    return model.get_weights() + values(model.optimizer.variables)


def check_the_elastic_state_syncs_commits_and_restores():
    model = quick_model("adam", seed=RANK)
    state = hvd.elastic.KerasState(model, epoch=RANK)

    def step():
        variables = model.trainable_variables
        apply(model.optimizer, [np.ones(each.shape) for each in variables], variables)
        state.epoch += 1

    @hvd.elastic.run
    def train(state, result):
        assert_close(model.get_weights(), make_model().get_weights(), 0)
        for epoch in (0, 1):
            committed = snapshot(model)
            step()
            state.restore()
            assert_close(snapshot(model), committed, 0)
            assert state.epoch == epoch
            step()
            state.commit()
        return result

    assert train(state, "done") == "done"
    with pytest.raises(ValueError, match="built model"):
        hvd.elastic.KerasState(make_model(with_input=False))


def check_a_restore_drops_the_passes_since_the_first_snapshot():
    model = make_model()
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=2)
    state = hvd.elastic.KerasState(model, optimizer)
    variables, before = model.trainable_variables, model.get_weights()
    apply(optimizer, [np.full(each.shape, 100.0) for each in variables], variables)
    state.restore()
    for _ in range(2):
        apply(optimizer, [np.ones(each.shape) for each in variables], variables)
    assert_close(model.get_weights(), [weight - 2 for weight in before])


def check_the_elastic_callbacks_resume_an_epoch():
    model = quick_model("sgd")
    commits = []

    class State(hvd.elastic.KerasState):
        def commit(self):
            super().commit()
            commits.append((self.epoch, self.batch, int(to_numpy(model.optimizer.iterations))))

    state = State(model, epoch=5, batch=2)
    resuming = [
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
    ]
    fit_shard(model, *dataset(4), epochs=2, callbacks=resuming)
    assert commits == [(5, 3, 2), (6, 0, 2), (6, 1, 4), (6, 3, 6), (7, 0, 6)]
