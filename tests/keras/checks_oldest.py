"""What TensorFlow 2.15 can't do."""

import pytest
from keras_support import compiled, dataset, fit_shard, hvd, make_model


def check_a_compiled_step_says_what_to_change():
    model = compiled(make_model(), hvd.DistributedOptimizer("sgd"), jit_compile=True)
    with pytest.raises(NotImplementedError, match="jit_compile=False"):
        fit_shard(model, *dataset(1))
