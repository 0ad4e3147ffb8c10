"""Going on from a saved model. Keras 3 on each back end, and Keras 2."""

from keras_support import (
    RANK,
    assert_close,
    assert_trained_as,
    clipping_adam,
    compiled,
    dataset,
    fit_shard,
    keras,
    make_model,
    ranks_agree,
    shared_folder,
    to_numpy,
    train_alone,
    values,
)

import roundel.keras as hvd


def check_a_saved_model_loads_plain_and_goes_on_distributed():
    x, y = dataset(4)
    half = len(x) // 2
    model = compiled(make_model(), hvd.DistributedOptimizer(clipping_adam()))
    fit_shard(model, x[:half], y[:half])
    reference = train_alone(make_model(), clipping_adam(), x, y)
    with shared_folder() as folder:
        for path in (folder / f"{RANK}.h5", folder / f"{RANK}.keras"):
            model.save(path)
            plain, ours = keras.models.load_model(path), hvd.load_model(path)
            assert type(plain.optimizer) is type(clipping_adam())
            assert_close(plain.get_weights(), model.get_weights(), 0)
            assert_close(values(ours.optimizer.variables), values(model.optimizer.variables), 0)
            fit_shard(ours, x[half:], y[half:])
            assert_trained_as(ours, reference)


def check_only_the_root_has_loaded_a_checkpoint():
    x, y = dataset(4)
    half = len(x) // 2
    saved = train_alone(make_model(), keras.optimizers.Adam(0.05), x[:half], y[:half])
    compiled(saved, saved.optimizer)  # Not eagerly, which the file would remember.
    with shared_folder() as folder:
        if RANK == 0:
            saved.save(folder / "model.keras")
            model = hvd.load_model(folder / "model.keras")
        else:
            model = make_model(seed=RANK, with_input=False)
            compiled(model, hvd.DistributedOptimizer(keras.optimizers.Adam(0.7)))
    fit_shard(
        model, x[half:], y[half:], callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    )
    assert_trained_as(model, train_alone(make_model(), keras.optimizers.Adam(0.05), x, y))
    assert to_numpy(model.optimizer.iterations) == 4
    assert ranks_agree(values(model.optimizer.variables))
