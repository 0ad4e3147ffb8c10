from pathlib import Path

import pytest
import real_gpu


@pytest.mark.gpu
@pytest.mark.newest
@real_gpu.each_way
def test_eager_graph_and_compiled_steps(way):
    source = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import numpy as np, tensorflow as tf
        from tf_support import *

        hvd.use_device()
        if not tf.config.get_visible_devices("GPU"):
            sys.exit({real_gpu.NONE_SEEN})
        values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
        mine = tf.Variable(values + RANK)
        assert "GPU" in mine.device
        for mode in (eagerly, in_function, compiled):
            close(mode(lambda: hvd.allreduce(tf.transpose(mine))), values.T + (SIZE - 1) / 2)

        tf.config.experimental.enable_tensor_float_32_execution(False)
        for wrap in (lambda step: step, tf.function, tf.function(jit_compile=True)):
            problem = Problem()
            step = wrap(problem.tape_step)
            for batch in Problem.batches():
                step(*batch)
            matches(problem.variables, Problem.solved_alone())

        import keras, roundel.keras
        model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4)])
        model.compile(roundel.keras.DistributedOptimizer("sgd"), "mse")
        assert model.jit_compile
        broadcast = roundel.keras.callbacks.BroadcastGlobalVariablesCallback(0)
        model.fit(values[0] + RANK, values[1], epochs=2, callbacks=[broadcast], verbose=0)
        ranks_agree(model.get_weights())
        """
    real_gpu.run(source, way)
