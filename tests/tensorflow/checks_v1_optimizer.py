"""The optimizer and the hook of v1 Sessions."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from tf_support import (
    RANK,
    SIZE,
    Problem,
    close,
    descent,
    hvd,
    in_session,
    matches,
    same,
    v1,
)

ALONE = Problem.solved_alone()
MEAN_FACTOR = (SIZE + 1) / 2


def train_in_session(make_optimizer, use_resource=True):
    with tf.Graph().as_default():
        problem = Problem(lambda value, name: v1.Variable(value + RANK, use_resource=use_resource))
        inputs = v1.placeholder(tf.int32, [None]), v1.placeholder(tf.float32, [None, 2])
        global_step = v1.train.get_or_create_global_step()
        step = make_optimizer().minimize(problem.loss(*inputs), global_step)
        with v1.train.MonitoredTrainingSession(
            hooks=[hvd.BroadcastGlobalVariablesHook(0)]
        ) as session:
            for batch in Problem.batches():
                session.run(step, dict(zip(inputs, batch, strict=True)))
            assert session.run(global_step) == Problem.STEPS
            return session.run(problem.variables)


def check_the_v1_optimizer_and_hook_match_one_process():
    matches(train_in_session(descent()), ALONE)
    matches(train_in_session(descent(groups=2), use_resource=False), ALONE)
    for wrap in (lambda step: step, tf.function):
        problem, optimizer = Problem(), descent()()

        @wrap
        def step(*batch, problem=problem, optimizer=optimizer):
            optimizer.minimize(partial(problem.loss, *batch), var_list=problem.variables)

        for batch in Problem.batches():
            step(*batch)
        matches(problem.variables, ALONE)


def check_v1_accumulation():
    options = {"backward_passes_per_step": 2, "sparse_as_dense": True}
    expected = Problem.solved_alone(passes=2)
    matches(train_in_session(descent(0.05, **options)), expected)
    matches(train_in_session(descent(average_aggregated_gradients=True, **options)), expected)
    with pytest.raises(ValueError, match="sparse_as_dense"):
        train_in_session(descent(backward_passes_per_step=2))

    with tf.Graph().as_default(), v1.Session() as session:
        variable, factor = v1.Variable(1.0), v1.placeholder(tf.float32, [])
        [(gradient, _)] = descent(**options)().compute_gradients(variable * factor)
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        found = [session.run(gradient, {factor: f}) for f in (np.inf, 1, RANK + 1, RANK + 1)]
        assert found == [np.inf, np.inf, RANK + 1, 2 * MEAN_FACTOR]


def check_v1_accumulation_waits_also_when_other_variables_are_updated():
    with tf.Graph().as_default(), v1.Session() as session:
        copy, master = v1.Variable(0.0), v1.Variable(0.0)
        optimizer = descent(1.0, backward_passes_per_step=2)()
        [(gradient, _)] = optimizer.compute_gradients(copy * (RANK + 1), [copy])
        update = optimizer.apply_gradients([(gradient, master)])
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        for expected in (0, -2 * MEAN_FACTOR):
            session.run(update)
            assert session.run(master) == expected


def check_a_v1_optimizer_may_return_a_value_or_nothing():
    class Adding(v1.train.Optimizer):
        def apply_gradients(self, pairs, returns):
            [(gradient, variable)] = pairs
            updated = variable.assign_add(gradient)
            return updated if returns else None

    def apply(variable, returns=True):
        optimizer = hvd.DistributedOptimizer(Adding(False, "Adding"))
        return optimizer.apply_gradients([(tf.constant(2.0), variable)], returns)

    assert in_session(lambda: apply(v1.Variable(1.0))) == 3
    variable = tf.Variable(1.0)
    tf.function(lambda: apply(variable, returns=False), autograph=False)()
    assert variable == 3


def check_v1_local_variables_and_slots():
    def build():
        own, shared = v1.Variable(0.0), v1.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(1, 0.9))
        optimizer.register_local_var(own)
        pairs = optimizer.compute_gradients((own + shared) * (RANK + 1))
        optimizer.apply_gradients(pairs)
        assert optimizer.get_name() == "DistributedMomentumOptimizer"
        assert optimizer.get_slot_names() == ["momentum"] and len(optimizer.variables()) == 2
        assert optimizer.get_slot(own, "momentum") is optimizer._optimizer.get_slot(own, "momentum")
        return [gradient for gradient, _ in pairs]

    close(in_session(build), [(RANK + 1) / SIZE, MEAN_FACTOR])


def check_v1_adasum():
    def train(passes):
        with tf.Graph().as_default(), v1.Session() as session:
            # The ranks' changes to the first are orthogonal and add. Those to the second are equal.
            apart, alike = v1.Variable(tf.ones([SIZE])), v1.Variable(1.0)
            optimizer = descent(1.0, op=hvd.Adasum, backward_passes_per_step=passes)()
            step = optimizer.minimize(tf.reduce_sum(apart * tf.one_hot(RANK, SIZE)) + alike)
            session.run(v1.global_variables_initializer())
            for _ in range(4):
                session.run(step)
            return session.run([apart, alike])

    if SIZE == 3:
        with pytest.raises(NotImplementedError, match="Adasum"):
            train(1)
        return
    for passes in (1, 2):
        matches(train(passes), [[-3] * SIZE, -3])
    variable = tf.Variable(tf.ones([SIZE]))
    descent(1.0, op=hvd.Adasum)().apply_gradients([(tf.one_hot(RANK, SIZE), variable)])
    same(variable, np.zeros(SIZE))
