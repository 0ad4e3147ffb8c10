"""Each operation and its gradient: eagerly, in tf.function and in a Session."""

import time

import numpy as np
import pytest
import tensorflow as tf
from tf_support import (
    MODES,
    RANK,
    RANKS,
    SIZE,
    close,
    eagerly,
    hvd,
    in_function,
    in_session,
    process_set,
    same,
    timeline,
    v1,
)

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS = [*INTEGERS, "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def sample(rank, shape=(4, 3), dtype="float32"):
    values = np.random.default_rng(rank).integers(5, size=shape)
    values = values * (1 + 2j) if "complex" in dtype else values
    return np.asarray(values).astype(tf.as_dtype(dtype).as_numpy_dtype)


def everyones(*args):
    return np.stack([sample(rank, *args) for rank in RANKS])


def gradient_of(operation, value, incoming):
    x = tf.constant(value)
    if not tf.executing_eagerly() and not tf.inside_function():
        return tf.gradients(operation(x), x, tf.constant(incoming))[0]
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = operation(x)
    return tape.gradient(y, x, tf.constant(incoming))


def check_every_dtype_in_every_operation():
    dtypes, shape = [*NUMBERS, "bool"], (2 * SIZE, 3)

    def build():
        tensors = [tf.constant(sample(RANK, shape, dtype)) for dtype in dtypes]
        return (
            hvd.grouped_allreduce(tensors[:-1], op=hvd.Sum),
            hvd.grouped_reducescatter(tensors[:-1], op=hvd.Sum),
            hvd.grouped_allgather(tensors),
            [hvd.broadcast(tensor, 1) for tensor in tensors],
            [hvd.alltoall(tensor) for tensor in tensors],
        )

    mine = slice(2 * RANK, 2 * RANK + 2)
    for mode in MODES:
        results = mode(build)
        for n, dtype in enumerate(dtypes):
            sent = everyones(shape, dtype)
            total = sent.sum(0).astype(sent.dtype)
            expected = (
                total,
                total[mine],
                np.concatenate(sent),
                sent[1],
                np.concatenate(sent[:, mine]),
            )
            for found, wanted in zip(results, expected, strict=True):
                if n < len(found):
                    assert found[n].dtype == wanted.dtype
                    same(found[n], wanted)


def check_reduce_ops_and_factors():
    sent = everyones((5,), "float64")
    for mode in MODES:
        found = mode(
            lambda: [
                *(hvd.allreduce(sent[RANK], op=op) for op in (None, hvd.Min, hvd.Max, hvd.Product)),
                hvd.allreduce(sent[RANK], op=hvd.Sum, prescale_factor=0.1, postscale_factor=1 / 3),
            ]
        )
        # As in Horovod, factors have 32 bits, and 10 * 0.7 then truncates to 6.
        scaled = sent.sum(0) * float(np.float32(0.1)) * float(np.float32(1 / 3))
        same(mode(lambda: hvd.allreduce(10, prescale_factor=0.7, op=hvd.Sum)), 6 * SIZE)
        wanted = sent.mean(0), sent.min(0), sent.max(0), sent.prod(0), scaled
        np.testing.assert_allclose(found, wanted, rtol=1e-14)
        same(mode(lambda: hvd.allreduce(tf.constant(-(SIZE + 1) * (RANK == 0)))), -1)
    with pytest.warns(DeprecationWarning):
        same(hvd.allreduce(1, average=False), SIZE)


def check_scalars_empty_tensors_and_variables():
    variable = tf.Variable(float(RANK))
    for mode in MODES:
        same(mode(lambda: hvd.allreduce(tf.zeros([0, 2]))), np.zeros([0, 2]))
        same(mode(lambda: hvd.allgather(RANK)), list(RANKS))
    for mode in (eagerly, in_function):
        same(mode(lambda: hvd.allreduce(variable, op=hvd.Max)), SIZE - 1)
    same(variable, RANK)
    empty = ()
    assert hvd.grouped_allreduce(empty) is empty
    assert hvd.grouped_allgather([]) == hvd.grouped_reducescatter([]) == []


def check_inputs_are_not_overwritten():
    def build():
        shared = tf.random.uniform([1000], seed=RANK) + 1
        return hvd.allreduce(shared, op=hvd.Sum), hvd.allreduce(shared * 1.5, op=hvd.Sum), shared

    for mode in MODES:
        total, scaled, own = mode(build)
        assert own.max() <= 2 <= total.min()
        close(scaled, 1.5 * total)


def check_means_of_16_bit_floats():
    for mode in MODES:
        for dtype in (tf.float16, tf.bfloat16):
            large = np.array([60000], dtype.as_numpy_dtype)
            mean = mode(lambda large=large: hvd.allreduce(large))
            assert mean.dtype == large.dtype and mean == large
        squeezed = mode(lambda: hvd.allreduce([60000.0, 1 / 3], compression=hvd.Compression.fp16))
        assert squeezed.dtype == np.float32
        same(squeezed, np.float16([60000, 1 / 3]))


def check_uneven_rows():
    for mode in MODES:
        gathered, (received, counts), share = mode(
            lambda: (
                hvd.allgather(sample(RANK, (RANK, 2))),
                hvd.alltoall(tf.fill([SIZE * RANK + 1], RANK), [RANK] * SIZE),
                hvd.reducescatter(sample(RANK, (SIZE + 1, 2))),
            )
        )
        same(gathered, np.concatenate([sample(rank, (rank, 2)) for rank in RANKS]))
        same(received, np.repeat(RANKS, RANKS))
        same(counts, list(RANKS))
        assert counts.dtype == np.int32
        close(share, np.array_split(everyones((SIZE + 1, 2)).mean(0), SIZE)[RANK])


def check_static_shapes_and_one_node_each():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [6, None, 2], name="x")
        unknown = v1.placeholder(tf.float32)
        assert (
            hvd.allreduce(x).shape.as_list() == hvd.broadcast(x, 0).shape.as_list() == [6, None, 2]
        )
        assert hvd.allgather(x).shape.as_list() == [None, None, 2]
        assert hvd.reducescatter(x).shape.as_list() == [None, None, 2]
        assert [node.name for node in graph.get_operations()[2:]] == [
            f"Horovod{kind}_x_0"
            for kind in ("Allreduce", "Broadcast", "Allgather", "Reducescatter")
        ]
        output, counts = hvd.alltoall(x, [3, 3])
        assert (output.shape.as_list(), counts.shape.as_list()) == ([None, None, 2], [None])
        assert hvd.allgather(unknown).shape.rank is hvd.reducescatter(unknown).shape.rank is None
        assert hvd.size_op().shape == hvd.join().shape == []


def check_indexed_slices():
    def build():
        slices = tf.IndexedSlices(
            tf.ones([RANK + 1, 2]), tf.fill([RANK + 1], RANK), tf.constant([9, 2])
        )
        mean = hvd.allreduce(slices)
        first, total, last = hvd.grouped_allreduce([1.0, slices, 2], op=hvd.Sum)
        return mean.indices, mean.values, mean.dense_shape, total.values, first, last

    rows = np.repeat(RANKS, np.add(RANKS, 1))
    for mode in MODES:
        indices, mean, dense_shape, total, first, last = mode(build)
        same(indices, rows)
        close(mean, np.ones([len(rows), 2]) / SIZE)
        same(total, np.ones([len(rows), 2]))
        assert (list(dense_shape), first, last) == ([9, 2], SIZE, 2 * SIZE)


def check_gradients():
    rows = [rank + 1 for rank in RANKS]
    start, uneven = sum(rows[:RANK]), (SIZE + 1, 2)
    shares = [np.array_split(sample(rank, uneven), SIZE)[rank] for rank in RANKS]

    def sparse(x):
        return hvd.allreduce(tf.IndexedSlices(x, tf.range(RANK + 1)), op=hvd.Sum).values

    gathered = (sum(rows), 2)
    own_rows = everyones(gathered).mean(0)[start : start + RANK + 1]
    cases = [
        (
            lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, postscale_factor=3),
            *(sample(0), sample(RANK), 6 * everyones().sum(0)),
        ),
        (
            lambda x: hvd.grouped_allreduce([tf.constant(1), x, 2 * x], name="group")[2],
            *(sample(0), sample(RANK), 2 * everyones().mean(0)),
        ),
        (hvd.allgather, sample(0, (RANK + 1, 2)), sample(RANK, gathered), own_rows),
        (sparse, sample(0, (RANK + 1, 2)), sample(RANK, gathered), own_rows),
        (hvd.allgather, 1.0, sample(RANK, (SIZE,)), everyones((SIZE,)).mean(0)[RANK]),
        (lambda x: hvd.broadcast(x, 1), sample(0), sample(RANK), everyones().mean(0) * (RANK == 1)),
        (
            lambda x: hvd.alltoall(x, [RANK + 1] * SIZE)[0],
            np.ones(SIZE * (RANK + 1) + 1, "float32"),
            np.full(sum(rows), RANK + 1, "float32"),
            [*np.repeat(rows, RANK + 1), 0],
        ),
        (
            lambda x: hvd.reducescatter(x, op=hvd.Sum, prescale_factor=0.5),
            *(sample(0, uneven), shares[RANK], np.concatenate(shares) * SIZE / 2),
        ),
        (hvd.reducescatter, sample(0, uneven), shares[RANK], np.concatenate(shares)),
    ]
    for mode in MODES:
        found = mode(lambda: [gradient_of(*case[:3]) for case in cases])
        for gradient, case in zip(found, cases, strict=True):
            close(gradient, case[3])


def check_gradients_through_a_function_and_of_second_order():
    x = tf.Variable(RANK + 1.0)
    inner = tf.function(lambda x: hvd.allreduce(x * x, op=hvd.Sum))
    with tf.GradientTape() as outer_tape:
        with tf.GradientTape() as tape:
            y = hvd.allreduce(x * x * x, op=hvd.Sum)
        first = tape.gradient(y, x)
    same(first, SIZE * 3 * (RANK + 1) ** 2)
    same(outer_tape.gradient(first, x), SIZE * 6 * (RANK + 1))
    with tf.GradientTape() as tape:
        y = tf.function(lambda x: inner(x) + inner(2 * x))(x)
    same(tape.gradient(y, x), SIZE * 10 * (RANK + 1))


def check_ranks_may_trace_in_different_orders():
    def build():
        x = tf.ones([2])
        with tf.GradientTape() as tape:
            tape.watch(x)
            order = np.random.default_rng(RANK).permutation(20)
            sums = {n: hvd.allreduce(x * n, op=hvd.Sum, name=f"t{n}") for n in map(int, order)}
            loss = sum(total * n for n, total in sums.items())
        return [sums[n][0] for n in range(20)], tape.gradient(loss, x)

    for mode in (in_function, in_session):
        sums, gradient = mode(build)
        same(sums, np.arange(20) * SIZE)
        same(gradient, [SIZE * (np.arange(20) ** 2).sum()] * 2)


def check_ranks_may_have_different_graphs():
    def build():
        if RANK == 0:
            tf.while_loop(lambda n: tf.random.uniform([]) > n, lambda n: [n + 0.5], [0.0])
        with tf.name_scope(f"rank{RANK}"):
            x = hvd.allreduce(1, op=hvd.Sum, name="layer/kernel:0", ignore_name_scope=True)
        body = lambda n: [hvd.allreduce(n, op=hvd.Sum, name="_grow it")]  # noqa: E731
        return tf.while_loop(lambda n: n < SIZE**3, body, [x], name="loop")[0]

    same(in_function(build), SIZE**3)


def check_unused_results_run():
    @tf.function
    def step():
        total = hvd.allreduce(1, op=hvd.Sum, name="maybe_used")
        return total if RANK == 0 else 0

    assert [step() for _ in range(3)] == [SIZE * (RANK == 0)] * 3


def check_loops_whose_iterations_could_overlap():
    def build():
        def body(n, total):
            hvd.allreduce(n, name="unused")
            return n + 1, total + hvd.allreduce(n, op=hvd.Sum) * n

        return tf.while_loop(lambda n, _: n < 30, body, [0, 0])[1]

    expected = SIZE * (np.arange(30) ** 2).sum()
    for mode in (in_function, in_session):
        time.sleep(0.1 * RANK)
        same(mode(build), expected)
    v1.disable_control_flow_v2()
    same(in_session(build), expected)
    v1.enable_control_flow_v2()


def check_names():
    captured = [tf.constant(np.zeros(500)) + 1 for _ in range(RANK + 1)][-1]

    def chain():
        x = tf.identity(captured, name="x")
        for _ in range(30):
            x = hvd.allreduce(x)
        with tf.name_scope("scope"):
            return hvd.allreduce(x, name="last"), hvd.allreduce(captured)

    with timeline() as names:
        in_function(chain)
        hvd.allreduce(1, name="eager")
    assert {"HorovodAllreduce_x_0", "scope/last", "allreduce.eager"} <= set(names)
    assert max(map(len, names)) < 220


def check_process_sets_and_queries():
    with process_set(RANKS[1:]) as others:
        id_ = others.process_set_id

        def build():
            queries = [
                *(hvd.rank_op(), hvd.local_rank_op(), hvd.local_size_op(), hvd.size_op()),
                *(
                    hvd.size_op(id_),
                    hvd.process_set_included_op(id_),
                    hvd.process_set_included_op(9),
                ),
            ]
            if RANK == 0:
                return queries, []
            value = np.float32([RANK])
            return queries, [
                hvd.allreduce(value, process_set=others),
                hvd.broadcast(value, SIZE - 1, process_set=others),
                gradient_of(
                    lambda x: hvd.allgather(x, process_set=others), value, np.float32(RANKS[1:])
                ),
            ]

        for mode in MODES:
            queries, results = mode(build)
            assert queries == [RANK, RANK, SIZE, SIZE, SIZE - 1, RANK > 0, -3]
            assert {query.dtype for query in queries} == {np.dtype("int32")}
            same(results, [[SIZE / 2], [SIZE - 1], [RANK]] if RANK else [])
        ids = hvd.mpi_ops._basics._get_process_set_ids_and_ranks()
        assert ids == {0: list(RANKS), id_: list(RANKS[1:])}
        is_member = tf.function(lambda: hvd.process_set_included_op(id_))
        assert is_member() == int(RANK > 0)
    assert is_member() == -3


def check_join():
    def build():
        totals = [hvd.allreduce(tf.ones([2]), name="late")] if RANK else []
        with tf.control_dependencies(None if tf.inside_function() else totals):
            return totals, hvd.join()

    for mode in MODES:
        totals, last = mode(build)
        close(totals, [[(SIZE - 1) / SIZE] * 2] if RANK else [])
        assert last.dtype == np.int32 and 0 < last < SIZE


def check_broadcasting_variables():
    for mode in (eagerly, in_function):
        variables = [tf.Variable([RANK, 1.0]), tf.Variable(RANK == 1), tf.Variable(RANK)]
        values = mode(lambda variables=variables: hvd.broadcast_(variables, 1))
        for found in (values, variables):
            assert [np.asarray(each).tolist() for each in found] == [[1, 1], True, 1]
    variable = tf.Variable(RANK)
    assert hvd.broadcast_variables(iter([variable]), 1, inplace=True) is None
    assert variable == 1
    assert hvd.broadcast_variables([], 0) is None

    with tf.Graph().as_default(), v1.Session() as session:
        both = [v1.Variable(RANK, use_resource=resource) for resource in (True, False)]
        session.run(v1.global_variables_initializer())
        for variable in both:
            assert session.run(hvd.broadcast_([variable], 1)) == [1] == session.run([variable])
        with pytest.raises(ValueError, match="not both"):
            hvd.broadcast_(both, 0)
        session.run(v1.global_variables_initializer())
        session.run(hvd.broadcast_global_variables(0))
        assert session.run(both) == [0, 0]


def check_objects():
    assert hvd.broadcast_object({"a": 1} if RANK == 1 else None, 1) == {"a": 1}
    with tf.Graph().as_default(), v1.Session() as session:
        assert hvd.broadcast_object_fn(1, session)(RANK) == 1
        assert hvd.allgather_object("x" * RANK, session) == ["x" * rank for rank in RANKS]
