import numpy as np
import tensorflow as tf
from harness import compare

import roundel.tensorflow as hvd

hvd.init()
X = tf.constant(np.random.default_rng(hvd.rank()).normal(size=(5, 4)), tf.float32)


def build_model(seed, width=3):
    tf.keras.utils.set_random_seed(seed + hvd.rank())
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(width)])
    return hvd.elastic.TensorFlowKerasState(model, tf.keras.optimizers.Adam(0.1), step=0, loss=None)


def advance_model(state):
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = tf.reduce_sum(tf.sin(state.model(X)))
    variables = state.model.trainable_variables
    state.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    if state.step == 1:
        state.optimizer.learning_rate.assign(0.03)
        state.loss = hvd.allreduce(loss)


def weights(state):
    return [*(each.numpy() for each in state.variables), state.loss.numpy()]


message = r"kernel.* is float32\[4, 3\] in the checkpoint"
compare(hvd, "model", build_model, advance_model, weights, lambda: build_model(0, 5), message)


def build_graph(seed):
    variables = [tf.Variable([seed, 2], dtype=dtype) for dtype in (tf.bfloat16, tf.int64)]
    step = [each.assign_add(hvd.allreduce(each, op=hvd.Sum)) for each in variables]
    session.run([each.initializer for each in variables])
    state = hvd.elastic.TensorFlowState(variables, step=0)
    state.operation = step
    return state


with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    compare(
        hvd,
        "graph",
        build_graph,
        lambda state: session.run(state.operation),
        lambda state: session.run(state.variables),
    )
