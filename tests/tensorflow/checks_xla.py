"""Operations and training steps under jit_compile=True."""

import numpy as np
import pytest
import tensorflow as tf
from checks_operations import NUMBERS, everyones, gradient_of, sample
from tf_support import (
    RANK,
    RANKS,
    SIZE,
    Problem,
    close,
    compiled,
    eagerly,
    hvd,
    in_session,
    matches,
    same,
)

jit = tf.function(autograph=False, jit_compile=True)


def check_operations_and_gradients_are_as_in_eager_code():
    even, uneven = sample(RANK, (2 * SIZE, 2)), sample(RANK, (SIZE + 1, 2))
    cases = [
        (lambda x: hvd.allreduce(x, prescale_factor=0.1, name='odd "name"\\'), even),
        (hvd.allgather, even),
        (hvd.allgather, np.float32(RANK)),
        (lambda x: hvd.broadcast(x, 1), even),
        (hvd.alltoall, even),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum), uneven),
        (lambda x: hvd.allreduce(tf.IndexedSlices(x, tf.range(2 * SIZE))).values, even),
    ]
    incoming = [sample(RANK, tuple(operation(x).shape)) for operation, x in cases]

    def build():
        return [
            (operation(x), gradient_of(operation, x, gradient))
            for (operation, x), gradient in zip(cases, incoming, strict=True)
        ]

    for found, expected in zip(
        *map(tf.nest.flatten, (compiled(build), eagerly(build))), strict=True
    ):
        close(found, expected)


def check_every_dtype_and_the_queries():
    dtypes = [*NUMBERS, "bool"]
    gathered, queries = compiled(
        lambda: (
            hvd.grouped_allgather([sample(RANK, (2,), dtype) for dtype in dtypes]),
            [hvd.rank_op(), hvd.size_op(), hvd.process_set_included_op(9), hvd.join()],
        )
    )
    for found, dtype in zip(gathered, dtypes, strict=True):
        same(found, everyones((2,), dtype).ravel())
    assert queries[:3] == [RANK, SIZE, -3] and queries[3] in RANKS


def check_unknown_dimensions():
    @tf.function(input_signature=[tf.TensorSpec([None, 3])], jit_compile=True)
    def step(x):
        return hvd.grouped_allreduce([x, 1.0], op=hvd.Sum)[0], hvd.allgather(x)

    for rows in (2, 5):
        total, gathered = step(sample(RANK, (rows, 3)))
        same(total, everyones((rows, 3)).sum(0))
        same(gathered, np.concatenate(everyones((rows, 3))))


def check_calls_keep_the_order_of_the_program():
    """Rank 0 is eager, so the others' unnamed calls pair up rightly only in that order."""

    def build():
        def send(n):
            return hvd.allreduce(tf.fill([n + 1], n), op=hvd.Sum)[0]

        nested = tf.function(send) if RANK else send
        results = [send(n) for n in range(6)]
        send(6)
        results += [nested(7), send(8), nested(9)]
        tf.while_loop(lambda n: n < 3, lambda n: [n + 1 + 0 * send(10)], [0])
        results += [tf.cond(tf.random.uniform([]) < 2, lambda: send(11), lambda: 0), send(12)]
        return results

    found = (compiled if RANK else eagerly)(build)
    assert found == [SIZE * n for n in (0, 1, 2, 3, 4, 5, 7, 8, 9, 11, 12)]


def check_a_compiled_function_in_a_session():
    assert in_session(lambda: jit(lambda x: hvd.allreduce(x, op=hvd.Sum))(tf.constant(1))) == SIZE


def check_the_gradient_of_a_loop():
    def cube(x):
        body = lambda n, y: (n + 1, hvd.allreduce(y * x))  # noqa: E731
        return tf.while_loop(lambda n, y: n < 2, body, (0, x), maximum_iterations=2)[1]

    close(compiled(lambda: gradient_of(cube, 2.0, 1.0)), 12.0)


def check_a_training_step_matches_one_process():
    problem = Problem(lambda value, name: tf.Variable(value + RANK))
    jit(lambda: hvd.broadcast_(problem.variables, 0))()
    step = jit(problem.tape_step)
    for batch in Problem.batches():
        step(*batch)
    matches(problem.variables, Problem.solved_alone())


def check_sync_batch_normalization():
    layer = hvd.SyncBatchNormalization()
    layer.build((None, 3))

    def build():
        return gradient_of(lambda x: layer(x, training=True), sample(RANK), sample(RANK + 9))

    close(compiled(build), eagerly(build))


def check_errors():
    with pytest.raises(NotImplementedError, match="jit_compile=False"):
        compiled(lambda: hvd.alltoall(tf.ones([SIZE]), [1] * SIZE))
    with pytest.raises(tf.errors.FailedPreconditionError, match="ragged"):
        compiled(lambda: hvd.allgather(tf.ones([RANK + 1]), name="ragged"))
    assert compiled(lambda: hvd.allreduce(1, op=hvd.Sum)) == SIZE
