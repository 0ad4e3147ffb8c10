"""What only Keras 3 has, on each back end."""

import json
import sys
import zipfile
from unittest import mock

import numpy as np
import pytest
from keras_support import (
    BACKEND,
    RANK,
    SIZE,
    apply,
    assert_close,
    compiled,
    keras,
    make_model,
    policy,
    shared_folder,
    tensor,
    values,
    variable,
)

import roundel.keras as hvd

OWN, MEAN = RANK + 1.0, (SIZE + 1) / 2


def check_apply_with_and_without_the_variables():
    optimizer, variables = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)), [variable([0])]
    optimizer.apply([tensor([OWN])], variables)
    optimizer.apply([tensor([OWN])])
    assert_close(values(variables), [-2 * MEAN])
    with pytest.raises(ValueError, match="No gradients"):
        optimizer.apply([None])


def check_keras_own_accumulation():
    plain, variables = keras.optimizers.SGD(1.0, gradient_accumulation_steps=2), [variable([0])]
    optimizer = hvd.DistributedOptimizer(plain)
    for gradient in (OWN, 3 * OWN):
        optimizer.apply([tensor([gradient])], variables)
    assert_close(values(variables), [-2 * MEAN])
    with pytest.raises(ValueError, match="not both"):
        hvd.DistributedOptimizer(plain, backward_passes_per_step=2)


def check_the_moving_average_starts_from_the_weights_when_accumulating():
    plain, variables = keras.optimizers.SGD(0.0, use_ema=True), [variable([5])]
    optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
    for _ in range(2):
        optimizer.apply([tensor([OWN])], variables)
    optimizer.finalize_variable_values(variables)
    assert_close(values(variables), [5])


def check_the_statistics_of_float8_take_the_maximum():
    statistic = variable([0])
    statistic.overwrite_with_gradient = True
    optimizer = hvd.DistributedOptimizer(
        "sgd", backward_passes_per_step=2, average_aggregated_gradients=True
    )
    for gradient in (OWN, 0.5):
        optimizer.apply([tensor([gradient])], [statistic])
    assert_close(values([statistic]), [SIZE])


def check_a_file_names_no_back_end():
    model = compiled(make_model(), hvd.DistributedOptimizer("adam"))
    with shared_folder() as folder:
        model.save(folder / f"{RANK}.keras")
        config = zipfile.Path(folder / f"{RANK}.keras", "config.json").read_text()
    saved = json.loads(config)["compile_config"]["optimizer"]
    assert (saved["module"], saved["class_name"]) == ("keras.optimizers", "Adam")
    assert "roundel" not in config


def check_a_mixed_precision_model_keeps_its_loss_scale_and_skips_together():
    with policy("mixed_float16"):
        optimizer = hvd.DistributedOptimizer("adam", backward_passes_per_step=2)
        model = compiled(make_model(), optimizer)
    model.optimizer.build(model.trainable_variables)
    model.optimizer.dynamic_scale.assign(8.0)
    with shared_folder() as folder:
        for path in (folder / f"{RANK}.keras", folder / f"{RANK}.h5"):
            model.save(path)
            with policy("mixed_float16"):
                loaded = hvd.load_model(path)
            gradients = [np.full(w.shape, np.inf if RANK else 1) for w in loaded.weights]
            apply(loaded.optimizer, gradients, loaded.trainable_variables)
            assert_close(values([loaded.optimizer.dynamic_scale]), [4])
            assert_close(loaded.get_weights(), model.get_weights(), 0)


def check_optimizers_of_ones_own_load():
    class Unregistered(keras.optimizers.SGD):
        pass

    @keras.saving.register_keras_serializable("checks")
    class Registered(keras.optimizers.SGD):
        pass

    with shared_folder() as folder:
        for cls, custom in ((Unregistered, [Unregistered]), (Registered, None)):
            model = compiled(make_model(), hvd.DistributedOptimizer(cls(1.0)))
            model.save(folder / f"{RANK}.keras")
            loaded = hvd.load_model(folder / f"{RANK}.keras", custom_optimizers=custom)
            assert isinstance(loaded.optimizer, cls)
            loaded.optimizer.apply([tensor(np.full(w.shape, OWN)) for w in loaded.weights])
            assert_close(loaded.get_weights()[-1:], [-MEAN])


def check_use_device_is_that_of_the_back_end():
    with mock.patch(f"roundel.{keras.backend.backend()}.use_device") as use_device:
        hvd.use_device()
    use_device.assert_called_once_with()


def check_only_the_binding_of_the_back_end_is_loaded():
    loaded = {name for name in ("tensorflow", "torch", "jax") if f"roundel.{name}" in sys.modules}
    assert loaded == {BACKEND}
    assert (sys.modules["tensorflow"] is None) == (BACKEND != "tensorflow")
