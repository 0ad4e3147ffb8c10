"""Ways to train one variable, whose name says which. Run as a script, they may warn."""

import numpy as np
import tensorflow as tf
from tf_support import RANK, hvd, v1

HAS_XLA = not tf.__version__.startswith("2.15.")
WAYS = ["eager", "function", "session", *["compiled"] * HAS_XLA]


def train(way, name, steps=3, broadcast_after=None, calls_per_step=1, local=False, **options):
    """The ranks start from different values."""
    if way == "session":
        return _train_in_session(name, steps, broadcast_after, local)
    variable = tf.Variable(np.float32([RANK, 1]), name=name)

    def gradient():
        with tf.GradientTape() as tape:
            loss = variable * variable
        tape = hvd.DistributedGradientTape(tape, **options)
        if local:
            tape.register_local_source(variable)
        return tape.gradient(loss, variable)

    if way != "eager":
        gradient = tf.function(gradient, jit_compile=way == "compiled")
    for step in range(1, steps + 1):
        variable.assign_sub(0.01 * sum(gradient() for _ in range(calls_per_step)))
        if step == broadcast_after:
            hvd.broadcast_variables([variable], 0)


def _train_in_session(name, steps, broadcast_after, local):
    with tf.Graph().as_default(), v1.Session() as session:
        variable = v1.Variable(np.float32([RANK, 1]), name=name)
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.01))
        if local:
            optimizer.register_local_var(variable)
        update = optimizer.minimize(variable * variable)
        session.run(variable.initializer)
        for step in range(1, steps + 1):
            session.run(update)
            if step == broadcast_after:
                session.run(hvd.broadcast_global_variables(0))


if __name__ == "__main__":
    for way in WAYS:
        train(way, f"apart_{way}", steps=10)
        train(way, f"mended_{way}", steps=10, broadcast_after=1)
        train(way, f"local_{way}", local=True)
    hvd.allgather_object(None)
    print("ways:", *WAYS)
