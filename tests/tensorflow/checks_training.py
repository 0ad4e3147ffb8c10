"""The tape, synchronised batch normalization and the elastic states."""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tf_support import (
    RANK,
    RANKS,
    SIZE,
    Problem,
    close,
    descent,
    eagerly,
    hvd,
    in_function,
    matches,
    process_set,
    ranks_agree,
    same,
    timeline,
    v1,
)

from roundel.tensorflow._gradients import consume_reduced

keras = tf.keras
ALONE = Problem.solved_alone()
MEAN_FACTOR = (SIZE + 1) / 2


def taped(variables, persistent=False):
    """A tape and a loss whose gradient is RANK + 1 for each element."""
    with tf.GradientTape(persistent) as tape:
        loss = sum(tf.reduce_sum(tf.convert_to_tensor(each)) for each in variables) * (RANK + 1)
    return tape, loss


def check_the_tape_matches_one_process():
    for trace, options in [
        (False, {}),
        (False, {"op": hvd.Sum}),
        (False, {"groups": 2, "sparse_as_dense": True}),
        (False, {"gradient_predivide_factor": 2.0, "sparse_as_dense": True}),
        (True, {}),
        (True, {"groups": "explicit", "device_dense": "/cpu:0", "device_sparse": "/cpu:0"}),
    ]:
        problem = Problem()
        if options.get("groups") == "explicit":
            options["groups"] = [problem.variables[::2]]
        step = partial(
            problem.tape_step,
            wrap=partial(hvd.DistributedGradientTape, **options),
            rate=0.1 / SIZE if "op" in options else 0.1,
        )
        step = tf.function(step, autograph=False) if trace else step
        for batch in Problem.batches():
            step(*batch)
        matches(problem.variables, ALONE)


def check_groups_are_operations():
    variables = [tf.Variable(1.0) for _ in range(5)]
    for groups, count in [(None, 1), (2, 2), ([variables[:3]], 3)]:
        tape, loss = taped(variables)
        with timeline() as names:
            hvd.DistributedGradientTape(tape, groups=groups).gradient(loss, variables)
        assert len([name for name in names if "Tape" in name and "vote" not in name]) == count
        assert groups or not any("vote" in name for name in names), "the watch adds no operation"


def check_the_tape_keeps_its_kind():
    class OwnTape(tf.GradientTape):
        pass

    used, unused = tf.Variable(1.0), tf.Variable(1.0)
    with hvd.DistributedGradientTape(OwnTape(persistent=True), op=hvd.Sum) as tape:
        loss = used * (RANK + 1)
    assert isinstance(tape, OwnTape)
    total = SIZE * MEAN_FACTOR
    assert tape.gradient(loss, (used, unused)) == [total, None]
    assert tape.gradient(loss, used, tf.constant(2.0)) == 2 * total
    assert tape.gradient(loss, {"a": used}) == {"a": total}
    assert hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, [used]) == [total]
    tape, loss = taped([used])
    tape = hvd.DistributedGradientTape(tape)
    tape.gradient(loss, [used])
    with pytest.raises(RuntimeError, match="non-persistent"):
        tape.gradient(loss, [used])


def check_local_sources_and_layers():
    layers = [keras.layers.Dense(1, use_bias=False) for _ in range(2)]
    for layer in layers:
        layer.build((None, 1))
    own, shared = (layer.trainable_weights[0] for layer in layers)
    for scale in (True, False):
        tape, loss = taped([own, shared], persistent=True)
        tape = hvd.PartialDistributedGradientTape(
            tape, local_layers=layers[0], scale_local_gradients=scale
        )
        expected = (RANK + 1) / (SIZE if scale else 1)
        close(tape.gradient(loss, [own, shared]), [[[expected]], [[MEAN_FACTOR]]])
        [local], [reduced] = tape.get_local_and_global_gradients(loss, [shared, own])
        assert local[0] is own and reduced[0] is shared
        close([local[1], reduced[1]], [[[expected]], [[MEAN_FACTOR]]])


def check_generic_names_pair_differing_graphs():
    variable = tf.Variable(1.0, name=f"of_rank_{RANK}")

    def build():
        with tf.name_scope(f"rank{RANK}"):
            tape, loss = taped([variable])
            return hvd.DistributedGradientTape(tape).gradient(loss, [variable], None, True)

    assert in_function(build) == [MEAN_FACTOR]


def check_a_tape_on_a_process_set():
    variable = tf.Variable(1.0)
    with process_set(RANKS[1:]) as others:

        def build():
            tape, loss = taped([variable])
            return hvd.DistributedGradientTape(tape, process_set=others).gradient(loss, [variable])

        for mode in (eagerly, in_function):
            assert mode(build) == [SIZE / 2 + 1 if RANK else 1]
        assert not consume_reduced(variable, hvd.global_process_set)


def check_16_bit_gradients():
    for dtype in (tf.float16, tf.bfloat16):
        variable, large = tf.Variable(0, dtype=dtype), tf.constant(60000, dtype)
        with tf.GradientTape() as tape:
            loss = variable * large
        [gradient] = hvd.DistributedGradientTape(tape).gradient(loss, [variable])
        assert gradient.dtype == dtype and gradient == large


def check_a_rank_joins_while_others_exchange_embedding_gradients():
    for wrap in (lambda step: step, partial(tf.function, autograph=False)):
        problem = Problem()
        step = wrap(problem.tape_step)
        for batch in list(Problem.batches())[: None if RANK else 1]:
            step(*batch)
        last = hvd.join()
        assert last != 0
        before = [variable.numpy() for variable in problem.variables]
        assert not np.array_equal(before[0], hvd.broadcast_object(before[0])) or RANK == 0
        hvd.broadcast_variables(problem.variables, last)
        for batch in Problem.batches():
            step(*batch)
        ranks_agree(problem.variables)


def check_only_the_root_has_loaded_a_checkpoint():
    problem = Problem()
    if RANK == 0:
        with tempfile.TemporaryDirectory() as folder:
            saved = tf.train.Checkpoint(weights=list(map(tf.Variable, ALONE)))
            path = saved.write(str(Path(folder, "checkpoint")))
            tf.train.Checkpoint(weights=problem.variables).read(path).assert_consumed()
    hvd.broadcast_variables(problem.variables, 0)
    for variable, expected in zip(problem.variables, ALONE, strict=True):
        same(variable, expected)


def check_marks_for_the_keras_optimizer():
    def new_case():
        variable = tf.Variable(1.0)

        def reduce():
            tape, loss = taped([variable])
            return hvd.DistributedGradientTape(tape).gradient(loss, [variable])

        return variable, reduce, lambda: consume_reduced(variable)

    function = partial(tf.function, autograph=False)

    _, reduce, ask = new_case()
    assert not ask()
    reduce()
    assert [ask(), ask()] == [True, False]

    _, reduce, ask = new_case()
    assert in_function(lambda: (reduce(), ask(), ask()))[1:] == (True, False)
    assert not ask(), "the function spent its own mark"

    _, reduce, ask = new_case()
    inner = function(reduce)
    for _ in range(2):
        answers = in_function(lambda: (ask(), inner(), ask(), ask(), inner(), function(ask)()))
        assert answers[2:4] == (True, False) and answers[5] and not answers[0]

    _, reduce, ask = new_case()
    inner = function(reduce)
    for _ in range(2):
        inner()
        assert [ask(), ask()] == [True, False]

    def differentiate_plainly(variable):
        tape, loss = taped([variable])
        return tape.gradient(loss, sources={"only": variable})

    for mode in (lambda build: build(), lambda build: function(build)()):
        variable, reduce, ask = new_case()
        plain = partial(differentiate_plainly, variable)
        for steps, is_marked in [
            ((reduce, plain, ask), False),
            ((function(reduce), plain, function(ask)), False),
            ((reduce, ask, function(ask)), False),
            ((plain, reduce, ask), True),
        ]:
            assert bool(mode(lambda steps=steps: [step() for step in steps])[-1]) == is_marked

    variable, reduce, ask = new_case()
    reduce()
    assert in_function(ask) and in_function(ask), "an optimizer's function may be traced twice"
    assert not in_function(lambda: (variable * 2, ask()))[1], "a whole step ignores a stale mark"


def check_a_mismatch_names_the_variable():
    shapes = {"table": [3], "fine": [1], "odd": [1 + RANK]}
    weights = [tf.Variable(tf.ones(shape), name=name) for name, shape in shapes.items()]

    def loss(table, fine, odd):
        return tf.gather(table, 0) + tf.reduce_sum(fine) + tf.reduce_sum(odd)

    def from_tape(weights):
        with tf.GradientTape() as tape:
            total = loss(*weights)
        return hvd.DistributedGradientTape(tape).gradient(total, weights)[-1]

    def from_optimizer(weights):
        total = partial(loss, *weights)
        return descent()().compute_gradients(total, weights)[-1][0]

    for exchange in (from_tape, from_optimizer, partial(hvd.broadcast_, root_rank=0)):
        for mode in (eagerly, in_function):
            with pytest.raises(tf.errors.FailedPreconditionError, match='"odd:0"'):
                mode(partial(exchange, weights))


def check_bad_wrapper_arguments():
    for options in [
        {"groups": -1},
        {"groups": [[1]]},
        {"op": hvd.Sum, "gradient_predivide_factor": 2},
        {"local_layers": [3]},
    ]:
        with pytest.raises(ValueError, match=list(options)[-1]):
            hvd.PartialDistributedGradientTape(tf.GradientTape(), **options)
    for options in [
        {"backward_passes_per_step": 0},
        {"backward_passes_per_step": 2},
        {"op": hvd.Adasum, "average_aggregated_gradients": True},
    ]:
        with pytest.raises(ValueError, match=list(options)[-1]):
            descent(**options)()
    with pytest.raises(ValueError, match="optimizer must be"):
        hvd.DistributedOptimizer(3)
    with pytest.raises(ValueError, match="GradientTape"):
        hvd.DistributedGradientTape(3)
    with pytest.raises(ValueError):
        hvd.DistributedOptimizer(keras.optimizers.SGD(), op=hvd.Adasum)
    for fused in (True, None):
        with pytest.raises(ValueError, match="fused"):
            hvd.SyncBatchNormalization(fused)


def check_a_tape_and_a_keras_optimizer_reduce_once():
    for wrap in (lambda step: step, partial(tf.function, autograph=False)):
        variable = tf.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)

        def step(distribute, variable=variable, optimizer=optimizer):
            tape, loss = taped([variable])
            tape = hvd.DistributedGradientTape(tape, op=hvd.Sum) if distribute else tape
            gradients = [0.5 * gradient for gradient in tape.gradient(loss, [variable])]
            optimizer.apply_gradients(zip(gradients, [variable], strict=True))

        step = wrap(step)
        for distribute in (True, True, False, True):
            step(distribute)
        same(variable, -4 * 0.5 * SIZE * MEAN_FACTOR)


def check_sync_batch_normalization_matches_one_process():
    random = np.random.default_rng(0)
    batch = random.normal(np.arange(4 * SIZE)[:, None, None], size=(4 * SIZE, 2, 3))
    batch, weights = np.float32(batch), np.float32(random.normal(size=batch.shape))

    def run(layer, rows):
        x = tf.constant(batch[rows])
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
            loss = tf.reduce_sum(y * weights[rows])
        return y, tape.gradient(loss, x)

    plain = keras.layers.BatchNormalization(axis=1)
    expected, mine = run(plain, slice(None)), slice(4 * RANK, 4 * RANK + 4)
    for mode in (eagerly, in_function):
        layer = hvd.SyncBatchNormalization(axis=1)
        layer.build(batch.shape)
        for found, whole in zip(mode(partial(run, layer, mine)), expected, strict=True):
            close(found, whole[mine])
        matches(layer.get_weights(), plain.get_weights())
    assert layer.name.startswith("sync_batch_normalization")
    far_from_zero = hvd.SyncBatchNormalization()(np.float32([[9999], [10001]]), training=True)
    np.testing.assert_allclose(far_from_zero, [[-1], [1]], atol=0.01)


def check_a_model_with_sync_batch_normalization_saves_and_loads():
    layers = [hvd.SyncBatchNormalization(), hvd.SyncBatchNormalization(momentum=0.5)]
    with tempfile.TemporaryDirectory() as folder:
        keras.Sequential([keras.Input([2]), *layers]).save(f"{folder}/model.keras")
        loaded = keras.models.load_model(f"{folder}/model.keras").layers[-1]
    assert isinstance(loaded, hvd.SyncBatchNormalization) and loaded.momentum == 0.5


def exercise_state(state, read, write):
    assert hvd.elastic.run(lambda state, extra: state.epoch + extra)(state, extra=1) == 11
    assert read() == 0
    for commits, expected in [(False, (0, 10)), (True, (5, 11))]:
        write(5)
        state.epoch = 11
        if commits:
            state.commit()
        write(6)
        state.restore()
        assert (read(), state.epoch) == expected
    write(RANK + 7)
    state.sync()
    assert read() == 7


def check_elastic_states():
    variable = tf.Variable(RANK)
    state = hvd.elastic.TensorFlowState([variable], epoch=10 + RANK)
    exercise_state(state, variable.numpy, variable.assign)

    with tf.Graph().as_default(), v1.Session() as session:
        variable = v1.Variable(RANK)
        session.run(variable.initializer)
        state = hvd.elastic.TensorFlowState(epoch=10 + RANK)
        exercise_state(state, variable.eval, lambda value: session.run(variable.assign(value)))

    model = keras.Sequential([keras.layers.Dense(1)])
    with pytest.raises(ValueError, match="built"):
        hvd.elastic.TensorFlowKerasState(model)
    model.build((None, 1))
    optimizer = keras.optimizers.SGD(momentum=0.9)
    state = hvd.elastic.TensorFlowKerasState(model, optimizer, epoch=10 + RANK)
    momentum = optimizer.momentums[1]
    momentum.assign([RANK])
    exercise_state(state, lambda: momentum.numpy()[0], lambda value: momentum.assign([value]))
    ranks_agree(model.get_weights())


def check_tf_data_starts_no_tuning_thread_on_one_core():
    def new_threads(dataset, cpus):
        os.sched_setaffinity(0, cpus)
        before = set(Path("/proc/self/task").iterdir())
        iterator = iter(dataset)
        assert [int(number) for number in iterator] == [0, 1, 2]
        return len(set(Path("/proc/self/task").iterdir()) - before)

    numbers, chosen = tf.data.Dataset.range(3), tf.data.Options()
    chosen.autotune.enabled = True
    own = os.sched_getaffinity(0)
    try:
        new_threads(numbers, own)  # TensorFlow's own threads start now, if they haven't.
        untuned = new_threads(numbers, [min(own)])
        assert new_threads(numbers.with_options(chosen), [min(own)]) > untuned
        assert new_threads(numbers, range(os.cpu_count())) > untuned
    finally:
        os.sched_setaffinity(0, own)


def check_a_step_has_no_node_per_variable_for_comparing_weights():
    variables = [tf.Variable(1.0) for _ in range(8)]

    @tf.function
    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.add_n(variables)
        return hvd.DistributedGradientTape(tape).gradient(loss, variables)

    gradients.get_concrete_function()
    context.enable_run_metadata()
    try:
        gradients()
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    kinds = [node.op for graph in graphs for node in graph.post_optimization_graph.node]
    assert "RoundelCountStep" in kinds
    assert "Switch" not in kinds or len(tf.config.list_logical_devices()) > 1
