"""`jit_compile=True` on TensorFlow, which is Keras's default on a GPU."""

import numpy as np
from keras_support import (
    BATCH,
    SIZE,
    assert_trained_as,
    compiled,
    dataset,
    fit_shard,
    keras,
    make_model,
    seeded,
    train_alone,
)

import roundel.keras as hvd


def check_a_compiled_step_that_accumulates_and_scales_the_loss():
    x, y = dataset(6)
    optimizer = hvd.DistributedOptimizer(
        keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1, momentum=0.9)),
        backward_passes_per_step=2,
        average_aggregated_gradients=True,
    )
    model = compiled(make_model(), optimizer, jit_compile=True)
    fit_shard(model, x, y)
    plain = keras.optimizers.SGD(0.1, momentum=0.9)
    assert_trained_as(model, train_alone(make_model(), plain, x, y, 2 * BATCH * SIZE))


def check_a_compiled_step_with_an_embedding():
    def embedding():
        table = keras.layers.Embedding(10, 2, embeddings_initializer=seeded(0))
        return keras.Sequential([keras.Input((1,), dtype="int32"), table, keras.layers.Flatten()])

    _, y = dataset(3)
    x = np.random.default_rng(0).integers(10, size=(len(y), 1)).astype("int32")
    model = compiled(embedding(), hvd.DistributedOptimizer("sgd"), jit_compile=True)
    fit_shard(model, x, y)
    assert_trained_as(model, train_alone(embedding(), "sgd", x, y))
