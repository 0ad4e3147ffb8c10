"""Keras 3 on TensorFlow chooses XLA when it sees an accelerator, which Roundel may not suit."""

import contextlib
from unittest import mock

import pytest
import tensorflow as tf
from keras_support import (
    RANK,
    compiled,
    dataset,
    fit_shard,
    keras,
    make_model,
    policy,
    ranks_agree,
    shared_folder,
)

import roundel.keras as hvd


@contextlib.contextmanager
def accelerator(kind, visible=True):
    cpus = tf.config.list_physical_devices("CPU")
    devices = [*cpus, tf.config.PhysicalDevice(f"/physical_device:{kind}:0", kind)]
    with (
        mock.patch("tensorflow.config.list_physical_devices", return_value=devices),
        mock.patch(
            "tensorflow.config.get_visible_devices", return_value=devices if visible else cpus
        ),
    ):
        yield


class OwnStep(keras.Model):
    def train_step(self, data):
        return {}


with accelerator("XPU"):
    BEFORE_ANY_OPTIMIZER = compiled(OwnStep(), "sgd")


def check_auto_leaves_xla_out_of_the_steps_that_may_reduce():
    assert not BEFORE_ANY_OPTIMIZER.jit_compile
    for visible in (True, False):
        with accelerator("XPU", visible):
            for name in ("float32", "mixed_float16"):
                with policy(name):
                    model = compiled(make_model(), hvd.DistributedOptimizer("sgd"))
                assert model.jit_compile is not visible
            assert compiled(OwnStep(), "sgd").jit_compile is not visible
            assert compiled(make_model(), "sgd").jit_compile
            assert make_model().jit_compile


def check_auto_compiles_on_a_gpu():
    with accelerator("GPU"):
        model = compiled(make_model(), hvd.DistributedOptimizer("sgd"))
        assert model.jit_compile
        fit_shard(model, *dataset(1))
    assert ranks_agree(model.get_weights())


def check_an_explicit_true_says_what_to_change():
    with accelerator("XPU"):
        model = compiled(make_model(), hvd.DistributedOptimizer("sgd"), jit_compile=True)
        with pytest.raises(NotImplementedError, match="jit_compile=False"):
            fit_shard(model, *dataset(1))


def check_a_model_that_was_saved_with_xla_loads_without():
    with accelerator("XPU"), shared_folder() as folder:
        plain = compiled(make_model(), "sgd")
        assert plain.jit_compile
        for path in (folder / f"{RANK}.h5", folder / f"{RANK}.keras"):
            plain.save(path)
            model = hvd.load_model(path)
            assert not model.jit_compile
        fit_shard(model, *dataset(1))
    assert ranks_agree(model.get_weights())
