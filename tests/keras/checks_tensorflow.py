"""What only TensorFlow has, under Keras 3 and Keras 2."""

import time
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from keras_support import (
    RANK,
    SIZE,
    assert_close,
    assert_trained_as,
    dataset,
    everyones_stderr,
    fit_shard,
    keras,
    make_model,
    ranks_agree,
    shared_folder,
    train_alone,
    values,
    variable,
)

import horovod.tensorflow
import horovod.tensorflow.keras as hvd

OWN, TOTAL = RANK + 1.0, SIZE * (SIZE + 1) / 2


def summing(**options):
    """A second reduction would show, as it would not in a mean."""
    return hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum, **options)


def step_with(optimizer, weight, distributed_tape):
    with tf.GradientTape() as tape:
        loss = weight * OWN
    if distributed_tape:
        tape = horovod.tensorflow.DistributedGradientTape(tape, op=hvd.Sum)
    optimizer.apply_gradients(zip(tape.gradient(loss, [weight]), [weight], strict=True))


def check_a_distributed_tape_and_optimizer_reduce_once():
    for prepare in (lambda step: step, partial(tf.function, autograph=False)):
        for passes in (1, 2):
            optimizer, weight = summing(backward_passes_per_step=passes), variable([0])
            optimizer.build([weight])
            step = prepare(partial(step_with, optimizer, weight))
            for distributed_tape in (True, True, False, False):
                step(distributed_tape)
            assert_close(values([weight]), [-4 * TOTAL])


def check_one_optimizer_on_two_lists_in_one_step():
    optimizer, weights = summing(), [variable([0]), variable([0])]
    optimizer.build(weights)

    @tf.function(autograph=False)
    def step():
        for weight in weights:
            step_with(optimizer, weight, distributed_tape=False)

    for _ in range(3):
        step()
    assert_close(values(weights), [-3 * TOTAL] * 2)


def check_twin_optimizers_in_one_step_never_mix_their_gradients():
    """Their operations have one name, and on rank 0 the first one's input is the last to come."""

    def update(optimizer, weight, value, delay):
        gradient = tf.numpy_function(
            lambda: time.sleep(delay) or np.float32([value]), [], tf.float32, stateful=False
        )
        optimizer.apply_gradients([(tf.ensure_shape(gradient, [1]), weight)])

    for passes, prepare in ((2, lambda f: f), (1, partial(tf.function, autograph=False))):
        weights, updates = [variable([0]), variable([0])], []
        for weight, value, delay in zip(weights, (1, 10), (0 if RANK else 0.03, 0), strict=True):
            optimizer = summing(backward_passes_per_step=passes)
            optimizer.build([weight])
            updates.append(prepare(partial(update, optimizer, weight, value, delay)))
        step = tf.function(lambda updates=updates: [each() for each in updates], autograph=False)
        for _ in range(2):
            step()
        assert_close(values(weights), [-2 * SIZE, -20 * SIZE])


def check_a_tape_on_another_process_set_leaves_the_optimizer_its_work():
    alone, weight = hvd.add_process_set([0]), variable([0])
    with tf.GradientTape() as tape:
        loss = weight * OWN
    tape = horovod.tensorflow.DistributedGradientTape(tape, process_set=alone)
    summing().apply_gradients(zip(tape.gradient(loss, [weight]), [weight], strict=True))
    assert_close(values([weight]), [-TOTAL])
    hvd.remove_process_set(alone)


def check_sparse_gradients():
    def rows_after(optimizer, passes=1, local=False):
        table = variable(np.zeros((SIZE + 1, 1)))
        if local:
            optimizer.register_local_var(table)
        gradient = tf.IndexedSlices(tf.fill((2, 1), OWN), tf.constant([RANK, SIZE]), [SIZE + 1, 1])
        for _ in range(passes):
            optimizer.apply_gradients([(gradient, table)])
        return -table.numpy().ravel()

    expected = np.array([*range(1, SIZE + 1), TOTAL])
    assert_close(rows_after(summing()), expected)
    assert_close(rows_after(summing(sparse_as_dense=True)), expected)
    accumulating = summing(sparse_as_dense=True, backward_passes_per_step=2)
    assert_close(rows_after(accumulating, passes=2), 2 * expected)
    assert_close(rows_after(summing(), local=True)[[RANK, SIZE]], [OWN / SIZE] * 2)
    with pytest.raises(ValueError, match="sparse_as_dense=True"):
        rows_after(summing(backward_passes_per_step=2))


def check_the_tensorflow_binding_hands_over_with_its_options():
    optimizer = horovod.tensorflow.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    weight = variable([0])
    step_with(optimizer, weight, distributed_tape=False)
    assert_close(values([weight]), [-TOTAL])


def check_a_loop_that_broadcasts_after_its_first_step_gets_no_warning():
    optimizer, weight = summing(), variable([RANK])
    step = tf.function(partial(step_with, optimizer, weight, False), autograph=False)
    with everyones_stderr() as stderr:
        step()
        horovod.tensorflow.broadcast_variables([weight, *optimizer.variables], root_rank=0)
        for _ in range(4):
            step()
    assert "diverged" not in "".join(stderr)
    assert_close(values([weight]), [-5 * TOTAL])


def check_a_tensorflow_checkpoint_moves_between_plain_and_distributed():
    optimizer, weight = hvd.DistributedOptimizer("adam", backward_passes_per_step=2), variable([0])
    for _ in range(2):
        step_with(optimizer, weight, distributed_tape=False)
    plain = keras.optimizers.Adam()
    plain.build([weight])
    with shared_folder() as folder:
        path = tf.train.Checkpoint(optimizer=optimizer).save(folder / str(RANK))
        tf.train.Checkpoint(optimizer=plain).restore(path).assert_consumed()
    assert_close(values(plain.variables), values(optimizer.variables), 0)


def check_a_model_that_is_only_a_train_step_with_two_optimizers():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [make_model(RANK + seed, with_input=False) for seed in (0, 10)]
            self.first, self.second = (hvd.DistributedOptimizer("adam") for _ in self.parts)

        def train_step(self, data):
            for part, optimizer in zip(self.parts, (self.first, self.second), strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((part(data[0]) - data[1]) ** 2)
                weights = part.trainable_weights
                optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"loss": loss}

    x, y = dataset(3)
    model = Pair()
    model.compile()
    fit_shard(model, x, y, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert_trained_as(model.parts[1], train_alone(make_model(10), "adam", x, y))
    assert ranks_agree(model.get_weights())
