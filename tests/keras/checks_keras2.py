"""What only Keras 2.15 and tf-keras have: `compute_gradients` and the `legacy` optimizers."""

import tensorflow as tf
from keras_support import (
    RANK,
    SIZE,
    assert_close,
    assert_trained_as,
    compiled,
    dataset,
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
KINDS = (keras.optimizers.SGD, keras.optimizers.legacy.SGD)


def each_kind(**options):
    """A second reduction would show in a sum, as it would not in a mean."""
    for kind in KINDS:
        weight = variable([0])
        optimizer = hvd.DistributedOptimizer(kind(1.0), op=hvd.Sum, **options)
        yield optimizer, weight, lambda weight=weight: weight * OWN


def check_compute_gradients_reduces_and_apply_gradients_then_does_not():
    for optimizer, weight, loss in each_kind():
        for compute in (optimizer.compute_gradients, optimizer._compute_gradients):
            ((gradient, _),) = compute(loss, [weight])
            assert_close([gradient], [TOTAL])
            optimizer.apply_gradients([(gradient / 2, weight)])
        optimizer.minimize(loss, [weight])
        optimizer.apply_gradients([(tf.constant([OWN]), weight)])
        assert_close(values([weight]), [-3 * TOTAL])
        ((gradient, _),) = optimizer._compute_gradients(loss, [weight], tf.constant([2.0]))
        assert_close([gradient], [2 * TOTAL])


def check_gradients_computed_in_a_function_and_applied_outside():
    for optimizer, weight, loss in each_kind():

        @tf.function(autograph=False)
        def compute(optimizer=optimizer, weight=weight, loss=loss):
            return optimizer.compute_gradients(loss, [weight])[0][0]

        for _ in range(3):
            optimizer.apply_gradients([(compute(), weight)])
        assert_close(values([weight]), [-3 * TOTAL])


def check_minimize_with_a_distributed_tape():
    for optimizer, weight, loss in each_kind():
        with tf.GradientTape() as tape:
            value = loss()
        tape = horovod.tensorflow.DistributedGradientTape(tape, op=hvd.Sum)
        optimizer.minimize(value, [weight], tape=tape)
        assert_close(values([weight]), [-TOTAL])


def check_a_caller_who_has_aggregated_is_believed():
    for optimizer, weight, _ in each_kind():
        pairs = [(tf.constant([OWN]), weight)]
        optimizer.apply_gradients(pairs, experimental_aggregate_gradients=False)
        assert_close(values([weight]), [-OWN])


def check_compute_gradients_accumulates():
    for optimizer, weight, loss in each_kind(backward_passes_per_step=3):

        @tf.function(autograph=False)
        def step(optimizer=optimizer, weight=weight, loss=loss):
            pairs = optimizer._compute_gradients(loss, [weight])
            optimizer.apply_gradients(pairs)
            return pairs[0][0]

        for count, expected in enumerate((OWN, 2 * OWN, 3 * TOTAL, OWN), start=1):
            assert_close([step()], [expected])
            assert optimizer._agg_helper.counter.numpy() == count % 3
            assert optimizer.iterations.numpy() == count
        assert_close(values([weight]), [-3 * TOTAL])


def check_a_legacy_optimizer_with_loss_scaling_resumes_from_the_roots_h5():
    def scaled_adam(rate, scale):
        adam = keras.optimizers.legacy.Adam(rate, clipnorm=0.1)
        return keras.mixed_precision.LossScaleOptimizer(adam, initial_scale=scale)

    x, y = dataset(4)
    half = len(x) // 2
    model = compiled(make_model(), hvd.DistributedOptimizer(scaled_adam(0.05, 4)))
    fit_shard(model, x[:half], y[:half])
    with shared_folder() as folder:
        if RANK == 0:
            model.save(folder / "model.h5")
            model = hvd.load_model(folder / "model.h5", legacy_opts=True)
        else:
            model = compiled(make_model(RANK), hvd.DistributedOptimizer(scaled_adam(0.7, 64)))
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    fit_shard(model, x[half:], y[half:], callbacks=[broadcast])
    assert_trained_as(model, train_alone(make_model(), scaled_adam(0.05, 4), x, y))


def check_a_saved_model_folder_goes_on_distributed():
    x, y = dataset(2)
    half = len(x) // 2
    model = compiled(make_model(), hvd.DistributedOptimizer("sgd"))
    fit_shard(model, x[:half], y[:half])
    with shared_folder() as folder:
        model.save(folder / str(RANK))
        model = hvd.load_model(folder / str(RANK))
    fit_shard(model, x[half:], y[half:])
    assert_trained_as(model, train_alone(make_model(), "sgd", x, y))


def check_load_model_keeps_an_optimizer_that_custom_objects_made_distributed():
    class Own(keras.optimizers.legacy.SGD):
        pass

    def summing(**config):
        return hvd.DistributedOptimizer(Own(**config), op=hvd.Sum)

    model = compiled(make_model(), summing(learning_rate=1.0))
    with shared_folder() as folder:
        model.save(folder / f"{RANK}.h5")
        model = hvd.load_model(folder / f"{RANK}.h5", custom_objects={"Own": summing})
    model.optimizer.apply_gradients([(tf.fill([2], OWN), model.weights[-1])])
    assert_close(model.get_weights()[-1:], [-TOTAL])


def check_two_optimizers_in_one_run_of_a_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weight, gradients = tf.Variable(0.0), []
        for factor in (1, 10):
            optimizer = hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(), op=hvd.Sum)
            with tf.name_scope("part"):
                gradients += optimizer.get_gradients(weight * OWN * factor, [weight])
        session.run(weight.initializer)
        assert_close(session.run(gradients), [TOTAL, 10 * TOTAL])


def check_fit_in_a_v1_graph():
    x, y = dataset(4)
    plain = keras.optimizers.legacy.SGD(0.1, momentum=0.9)
    initial = make_model().get_weights()
    expected = train_alone(make_model(), plain, x, y, len(x) // 2).get_weights()
    with tf.Graph().as_default(), tf.compat.v1.Session():
        optimizer = hvd.DistributedOptimizer(
            keras.optimizers.legacy.SGD(0.1, momentum=0.9),
            backward_passes_per_step=2,
            average_aggregated_gradients=True,
        )
        model = compiled(make_model(), optimizer)
        model.set_weights([weight + RANK for weight in initial])
        hvd.broadcast_global_variables(0)
        assert ranks_agree(model.get_weights())
        fit_shard(model, x, y, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        assert_close(model.get_weights(), expected)
        assert hvd.allreduce(OWN, op=hvd.Sum) == TOTAL
