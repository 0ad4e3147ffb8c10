"""A script may import tf-keras itself, while `tf.keras` is Keras 3."""

import tf_keras
from keras_support import RANK, dataset, fit_shard, hvd, ranks_agree


def check_tf_keras_beside_keras_3():
    tf_keras.utils.set_random_seed(RANK)
    model = tf_keras.Sequential([tf_keras.layers.Dense(2)])
    model.compile(hvd.DistributedOptimizer(tf_keras.optimizers.SGD(momentum=0.9)), loss="mse")
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=1),
    ]
    history = fit_shard(model, *dataset(3), callbacks=callbacks).history
    assert ranks_agree(model.get_weights() + history["loss"])
    assert abs(history["lr"][0] - 0.1) < 1e-6
