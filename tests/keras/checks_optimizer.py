"""The optimizer's options, in loops of one's own. Keras 3 on each back end, and Keras 2."""

import numpy as np
import pytest
from keras_support import (
    IS_KERAS3,
    RANK,
    SIZE,
    apply,
    assert_close,
    join,
    keras,
    make_model,
    ranks_agree,
    tensor,
    to_numpy,
    values,
    variable,
)

import horovod.keras
import roundel.keras as hvd

OWN = RANK + 1.0
MEAN = (SIZE + 1) / 2
TOTAL = MEAN * SIZE


def sgd(**options):
    return hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), **options)


def steps_taken(optimizer, variables, gradient=OWN):
    """With a learning rate of 1, these are the gradients that were applied."""
    before = values(variables)
    apply(optimizer, [np.full(each.shape, gradient) for each in variables], variables)
    return [old - new for old, new in zip(before, values(variables), strict=True)]


def check_value_operations():
    assert_close([to_numpy(hvd.allreduce(OWN))], [MEAN])
    assert to_numpy(hvd.allreduce([RANK + 1], name="n", op=hvd.Sum)).tolist() == [TOTAL]
    scaled = hvd.allreduce(np.float32([OWN]), prescale_factor=2, postscale_factor=3)
    assert_close([to_numpy(scaled)], [6 * MEAN])
    assert to_numpy(hvd.allgather([RANK] * (RANK + 1))).tolist() == [
        rank for rank in range(SIZE) for _ in range(rank + 1)
    ]
    assert int(hvd.broadcast(RANK, SIZE - 1)) == SIZE - 1
    rows = np.arange(SIZE, dtype="float32") * OWN
    assert_close([to_numpy(hvd.reducescatter(rows))], [[RANK * MEAN]])
    assert_close([to_numpy(horovod.keras.allreduce(OWN))], [MEAN])
    with pytest.warns(DeprecationWarning):
        assert float(horovod.keras.allreduce(OWN, average=False)) == TOTAL
    with pytest.raises(ValueError, match="not both"):
        horovod.keras.allreduce(OWN, op=hvd.Sum)
    with pytest.raises(RuntimeError, match="BroadcastGlobalVariablesCallback"):
        hvd.broadcast_global_variables(0)


def check_sixteen_bit_means_near_the_top_of_the_range():
    for dtype, top in (("float16", 60000.0), ("bfloat16", 2.0**100)):
        mean = to_numpy(hvd.allreduce(tensor([top], dtype)))
        assert mean.astype("float32") == top
        assert mean.dtype == to_numpy(tensor([top], dtype)).dtype
    optimizer = sgd(compression=hvd.Compression.fp16)
    assert_close(steps_taken(optimizer, [variable([0])], 60001), [60000], 0)


def check_ops_predivide_and_groups():
    variables = [variable(np.zeros(length)) for length in (1, 2, 3)]
    for options, expected in (
        ({}, MEAN),
        ({"op": hvd.Sum, "name": "my optimizer"}, TOTAL),
        ({"gradient_predivide_factor": 4.0}, MEAN),
        ({"groups": 2}, MEAN),
        ({"groups": [[variables[2], variables[0]]]}, MEAN),
    ):
        assert_close(steps_taken(sgd(**options), variables), [expected] * 3)
    optimizer = horovod.keras.DistributedOptimizer(
        keras.optimizers.SGD(1.0), None, "", "", hvd.Compression.none, False, 1.0, hvd.Sum, 0, 2
    )
    assert_close(steps_taken(optimizer, variables), [TOTAL] * 3)


def check_a_missing_gradient_passes_through():
    variables = [variable([0]), variable([0])]
    sgd().apply_gradients(zip([None, tensor([OWN])], variables, strict=True))
    assert_close(values(variables), [0, -MEAN])


def check_accumulation_counts_passes_and_clears_infinities():
    optimizer, variables = sgd(backward_passes_per_step=3), [variable([0])]
    for step in range(1, 7):
        assert_close(steps_taken(optimizer, variables), [0 if step % 3 else 3 * MEAN])
        assert to_numpy(optimizer._agg_helper.counter) == step % 3
        assert to_numpy(optimizer.iterations) == step
    for gradient in (np.inf, np.nan, 1):
        apply(optimizer, [[gradient]], variables)
    assert_close(values(optimizer._agg_helper.variables), [0, 0], 0)


def check_a_gradient_of_an_earlier_pass_is_not_lost():
    optimizer, variables = sgd(backward_passes_per_step=2), [variable([0]), variable([0])]
    for first in (tensor([OWN]), None):
        optimizer.apply_gradients(zip([first, tensor([OWN])], variables, strict=True))
    assert_close(values(variables), [-MEAN, -2 * MEAN])


def check_local_variables():
    for scale, expected in ((True, OWN / SIZE), (False, OWN)):
        optimizer = sgd(scale_local_gradients=scale)
        variables = [variable(np.zeros(RANK + 1)), variable([0])]
        optimizer.register_local_var(variables[0])
        for _ in range(3):
            assert_close(steps_taken(optimizer, variables), [expected, MEAN])


def check_local_layers():
    model = make_model()
    optimizer = hvd.PartialDistributedOptimizer(
        keras.optimizers.SGD(1.0), local_layers=model.layers[0]
    )
    taken = steps_taken(optimizer, model.trainable_variables)
    assert_close(taken, [OWN / SIZE, OWN / SIZE, MEAN, MEAN])


def check_an_overflow_in_a_local_gradient_is_skipped_everywhere():
    optimizer = keras.mixed_precision.LossScaleOptimizer(sgd())
    variables = [variable([0]), variable([0])]
    optimizer.inner_optimizer.register_local_var(variables[0])
    apply(optimizer, [[np.inf if RANK == 0 else 1], [0.5]], variables)
    assert_close(values(variables), [0, 0], 0)
    apply(optimizer, [[1], [OWN]], variables)
    assert values(variables)[1] < 0
    assert ranks_agree(values(variables)[1:])


def check_process_sets():
    members = range(1, SIZE)
    subset = hvd.add_process_set(members)
    expected = sum(rank + 1 for rank in members) if RANK in members else OWN
    assert_close(steps_taken(sgd(process_set=subset, op=hvd.Sum), [variable([0])]), [expected])
    hvd.remove_process_set(subset)


def check_a_rank_joins_without_ever_stepping_an_optimizer():
    variables = [variable([0]), variable([0])]
    optimizer = sgd(op=hvd.Sum)
    optimizer.build(variables)
    if RANK:
        assert_close(steps_taken(optimizer, variables[:1]), [TOTAL - 1])
    join()
    for each in (sgd(op=hvd.Sum), optimizer):
        assert_close(steps_taken(each, variables[1:]), [TOTAL])


def check_existing_state_carries_over():
    def stepped_once(scaled):
        optimizer, variables = keras.optimizers.Adam(0.1), [variable([1, 2])]
        if scaled:
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
        apply(optimizer, [[3, -1]], variables)
        return optimizer, variables

    for scaled in (False, True):
        (plain, expected), (original, variables) = stepped_once(scaled), stepped_once(scaled)
        apply(plain, [[MEAN, MEAN]], expected)
        optimizer = hvd.DistributedOptimizer(original)
        apply(optimizer, [[OWN, OWN]], variables)
        assert_close(values(variables), values(expected))
        assert to_numpy(optimizer.iterations) == 2
        assert type(original) is type(plain)


def check_it_is_a_same_named_subclass_that_survives_its_config():
    plain = keras.optimizers.SGD(1.0)
    optimizer = hvd.DistributedOptimizer(plain, op=hvd.Sum)
    assert isinstance(optimizer, keras.optimizers.SGD)
    assert type(optimizer).__name__ == "SGD"
    assert optimizer.get_config() == plain.get_config()
    copy = optimizer.from_config(optimizer.get_config())
    assert_close(steps_taken(copy, [variable([0])]), [TOTAL])
    assert len(copy.variables) == len(copy.variables()) > 0
    twice = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
    assert_close(steps_taken(twice, [variable([0])]), [TOTAL])
    assert_close(steps_taken(plain, [variable([0])]), [OWN])

    scaler = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=2.0)
    scaler = hvd.DistributedOptimizer(scaler)
    copy = scaler.from_config(scaler.get_config())
    assert_close(steps_taken(copy, [variable([0])]), [MEAN / 2 if IS_KERAS3 else MEAN])


def check_what_a_config_would_lose_is_kept():
    class Unsaveable(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return tensor(0.5)

    plain = keras.optimizers.SGD(Unsaveable(), weight_decay=1.0)
    variables = [variable([8]), variable([8])]
    plain.exclude_from_weight_decay(var_list=variables[:1])
    assert_close(steps_taken(hvd.DistributedOptimizer(plain), variables), [MEAN / 2, MEAN / 2 + 4])


def check_bad_arguments():
    for options, cause in (
        ({"op": hvd.Adasum}, "Average or op=Sum"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs op=Average"),
        ({"backward_passes_per_step": 0}, "1 or more"),
        ({"groups": -1}, "groups"),
        ({"groups": [["kernel"]]}, "list of variables"),
    ):
        with pytest.raises(ValueError, match=cause):
            sgd(**options)
    for wrong in (None, 3, keras.optimizers.SGD, keras.layers.Dense(1)):
        with pytest.raises(ValueError, match="must be a Keras optimizer"):
            hvd.DistributedOptimizer(wrong)
    with pytest.raises(ValueError, match="local_layers"):
        hvd.PartialDistributedOptimizer("sgd", local_layers=[variable([0])])
    with pytest.raises(ValueError, match="takes a variable"):
        sgd().register_local_var("kernel")
    optimizer, variables = sgd(backward_passes_per_step=2), [variable([0]), variable([0])]
    optimizer.build(variables)
    apply(optimizer, [[1]], variables[:1])
    with pytest.raises(ValueError, match="an optimizer for each"):
        apply(optimizer, [[1]], variables[1:])
