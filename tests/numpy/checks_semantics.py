"""The rules of matching, joining and process sets, and what bad input gets. Needs 2+ ranks."""

import copy
import gc
import threading
import time
import weakref

import ml_dtypes
import numpy as np
import numpy_model as model
import pytest

import roundel.numpy as hvd
from roundel.core import world

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
LAST = SIZE - 1
IS_LAST = RANK == LAST


def where(ranks):
    """In a job on several hosts, an error names the host of ranks that share one."""
    membership = world.require().membership
    first, *more = {membership.hosts[membership.host_of[rank]] for rank in ranks}
    return "" if more or len(membership.hosts) == 1 else f" ({first})"


OTHERS = ("Rank 0" if SIZE == 2 else f"Ranks 0-{SIZE - 2}") + where(range(LAST))
THE_LAST = f"rank {LAST}{where([LAST])}"


def refused(error, text, function, *arguments, **options):
    with pytest.raises(error) as caught:
        function(*arguments, **options)
    assert text in str(caught.value)


def check_a_mismatch_names_the_tensor_the_ranks_and_both_values():
    ones = np.ones((2, 3), np.float32)
    cases = [
        ("allreduce", "shapes", [ones, ones.T], {}, "(2, 3)", "(3, 2)"),
        ("allreduce", "shapes", [ones[0, 0], ones[0, :1]], {}, "()", "(1,)"),
        ("allreduce", "shapes", [ones, np.ones(10**6, "f4")], {}, "(2, 3)", "(1000000,)"),
        ("allgather", "shapes", [ones, ones[:, :2]], {}, "(2, 3)", "(2, 2)"),
        ("reducescatter", "shapes", [ones, ones[:1]], {}, "(2, 3)", "(1, 3)"),
        ("allreduce", "dtypes", [ones, ones.astype("i4")], {}, "float32", "int32"),
        ("allreduce", "ops", [ones] * 2, {"op": [hvd.Sum, hvd.Max]}, "Sum", "Max"),
        ("allreduce", "prescale factors", [ones] * 2, {"prescale_factor": [1, 0.1]}, "1", "0.1"),
        ("allreduce", "postscale factors", [ones] * 2, {"postscale_factor": [2, 3]}, "2", "3"),
        ("broadcast", "roots", [ones] * 2, {"root_rank": [0, 1]}, "root_rank 0", "root_rank 1"),
    ]
    for kind, what, arrays, options, most, last in cases:
        refused(
            hvd.HorovodInternalError,
            f'{kind} "fc1": Mismatched {what}. {OTHERS} sent {most}; {THE_LAST} sent {last}.',
            getattr(hvd, kind),
            arrays[IS_LAST],
            name="fc1",
            **{option: values[IS_LAST] for option, values in options.items()},
        )
        assert hvd.allreduce(1, op=hvd.Sum, name="fc1") == SIZE


def check_a_mismatch_in_a_group_names_the_member_and_changes_nothing():
    group = [np.full(2, 5.0), np.ones(3 + IS_LAST)]
    error = hvd.HorovodInternalError
    refused(error, "in tensor 2 of the group", hvd.grouped_allreduce_, group, op=hvd.Sum)
    refused(error, "sent 1 tensors", hvd.grouped_allreduce, group[: 2 - IS_LAST])
    assert list(group[0]) == [5, 5]


def check_bad_arguments_fail_at_once_on_their_own_rank():
    if RANK != 0:
        return
    ones = np.ones(SIZE + 1)
    shared = np.lib.stride_tricks.as_strided(ones, (2, 2), (8, 8))
    for text, function, array, options in [
        ("can't be split equally", hvd.alltoall, ones, {}),
        ("one entry for each", hvd.alltoall, ones, {"splits": [1] * (SIZE + 1)}),
        ("add up to at most", hvd.alltoall, ones, {"splits": [2] * SIZE}),
        ("add up to at most", hvd.alltoall, ones, {"splits": [2**62] * SIZE}),
        ("longer rows", hvd.alltoall, np.broadcast_to(np.int8(1), SIZE * 2**31), {}),
        ("0 or more", hvd.alltoall, ones, {"splits": [-1] * SIZE}),
        ("whole number", hvd.alltoall, ones, {"splits": [0.5] * SIZE}),
        ("whole number", hvd.alltoall, ones, {"splits": [2**70] * SIZE}),
        ("a scalar has no rows", hvd.reducescatter, 1.0, {}),
        ("the root must be one of", hvd.broadcast, ones, {"root_rank": SIZE}),
        ("the root must be one of", hvd.broadcast, ones, {"root_rank": -1}),
        ("whole number", hvd.broadcast, ones, {"root_rank": "0"}),
        ("whole number", hvd.broadcast, ones, {"root_rank": 2**40}),
        ("not both", hvd.allreduce, ones, {"average": True, "op": hvd.Sum}),
        ("op must be", hvd.allreduce, ones, {"op": 6}),
        ("op must be", hvd.allreduce, ones, {"op": "sum"}),
        ("must be finite", hvd.allreduce, ones, {"prescale_factor": np.nan}),
        ("must be a number", hvd.allreduce, ones, {"postscale_factor": None}),
        ("bool can't be averaged", hvd.allreduce, [True], {}),
        ("not defined for complex128", hvd.allreduce, [1j], {"op": hvd.Max}),
        ("can't be exchanged", hvd.allgather, ["text"], {}),
        ("can't be exchanged", hvd.allreduce, None, {}),
        ("foreign byte order", hvd.allreduce, ones.astype(">f8"), {}),
        ("needs an array", hvd.allreduce_, [1.0], {}),
        ("read-only", hvd.allreduce_, np.frombuffer(bytes(8)), {}),
        ("share their memory", hvd.allreduce_, shared, {}),
        ("reduced twice", hvd.grouped_allreduce_, [ones, ones], {}),
        ("reduced twice", hvd.grouped_allreduce_, [ones[1:], ones[:2]], {}),
        ("limit of 1 PiB", hvd.allgather, np.broadcast_to(np.int8(1), 2**62), {}),
        ("limit of 1 PiB", hvd.allgather, np.empty((2**62, 0), np.int8), {}),
        ("must be a ProcessSet", hvd.remove_process_set, [0], {}),
        ("zero byte", hvd.start_timeline, "a\0b", {}),
        ("at most 65536 bytes", hvd.allreduce, ones, {"name": "x" * 70_000}),
        ("not registered", hvd.allreduce, ones, {"process_set": hvd.ProcessSet([0])}),
        ("must be a ProcessSet", hvd.allreduce, ones, {"process_set": [0]}),
    ]:
        refused(ValueError, text, function, array, **options)
    refused(hvd.HorovodInternalError, "Sum or Average", hvd.reducescatter, ones, op=hvd.Min)


def check_a_name_is_any_text():
    for name in ["a b/c:0", 'q"uo\\te\n', "é漢", "nul\0", "\udc80", "x" * 60_000, 7]:
        assert hvd.allreduce(1, op=hvd.Sum, name=name) == SIZE


def check_a_name_in_flight_is_refused_and_the_first_stays_valid():
    def submit_twice():
        handle = hvd.allreduce_async(1, op=hvd.Sum, name="twice")
        refused(ValueError, "in flight", hvd.allreduce_async, 2, name="twice")
        return handle

    handle = None if IS_LAST else submit_twice()
    assert IS_LAST or not hvd.poll(handle)
    hvd.barrier()
    if IS_LAST:
        handle = hvd.allreduce_async(1, op=hvd.Sum, name="twice")
    assert hvd.synchronize(handle) == SIZE
    assert hvd.synchronize(handle) is None


def check_work_goes_on_without_a_wait_and_abandoned_buffers_are_released():
    array = np.ones(500_000)
    hvd.allreduce_async_(array, op=hvd.Sum)
    handle = hvd.allreduce_async(0)
    while not hvd.poll(handle):
        time.sleep(0.001)
    assert (array == SIZE).all()
    watched = weakref.ref(array)
    del array
    hvd.barrier()
    gc.collect()
    assert watched() is None


def check_a_plain_copy_of_a_handle_stays_good():
    for plain in (int, copy.copy, np.int64, lambda handle: np.array([handle])[0]):
        number = plain(hvd.allreduce_async(1, op=hvd.Sum))
        assert hvd.synchronize(number) == SIZE


def check_a_group_may_hold_the_columns_of_one_array():
    array = np.ones((50_000, 2))
    hvd.grouped_allreduce_([array[:, 0], array[:, 1]], op=hvd.Sum)
    assert (array == SIZE).all()


def check_threads_block_on_names_in_opposite_orders():
    results = {}

    def reduce(number):
        for _ in range(20):
            results[number] = hvd.allreduce(np.full(20_000, number), op=hvd.Sum, name=number + 1)

    threads = [threading.Thread(target=reduce, args=(number,)) for number in range(4)]
    for thread in threads[:: -1 if RANK % 2 else 1]:
        thread.start()
    for thread in threads:
        thread.join()
    assert all((results[number] == number * SIZE).all() for number in range(4))


def check_rounding():
    for dtype in (np.float16, ml_dtypes.bfloat16):
        for length in (1, 100_000):
            top = np.full(length, 60000, dtype)
            model.assert_same(hvd.allreduce(top), top)
    assert hvd.allreduce(np.int32(-2 * SIZE + 1 if RANK == 0 else 0)) == -1
    assert hvd.allreduce(np.int64(2**58 + 1), op=hvd.Sum) == SIZE * (2**58 + 1)
    for op in (hvd.Min, hvd.Max):
        assert np.isnan(hvd.allreduce(np.where(np.arange(SIZE) == RANK, np.nan, 1), op=op)).all()


def check_an_unaligned_array():
    array = np.frombuffer(bytearray(8 * 30_000 + 1), np.float64, offset=1)
    array[:] = RANK
    assert (hvd.allreduce_(array, op=hvd.Max) == LAST).all()


def check_average_is_a_deprecated_spelling():
    with pytest.deprecated_call():
        assert hvd.allreduce(2.0, average=False) == 2 * SIZE


def check_only_allreduce_and_barrier_work_during_a_join():
    if IS_LAST:
        ones = np.ones(SIZE)
        for function in (hvd.allgather, hvd.alltoall, hvd.reducescatter):
            refused(hvd.HorovodInternalError, "called join()", function, ones)
        refused(hvd.HorovodInternalError, OTHERS.lower(), hvd.broadcast, ones, RANK)
        hvd.barrier()
        assert hvd.allreduce(float(SIZE)) == 1
    assert hvd.join() == LAST


def check_adasum():
    if SIZE & (SIZE - 1):
        refused(NotImplementedError, "1, 2, 4", hvd.allreduce, 1.0, op=hvd.Adasum)
        return
    rng = np.random.default_rng(5)
    group = [[rng.normal(1, size=length) for _ in range(SIZE)] for length in (1, 5, 300_000)]
    results = hvd.grouped_allreduce([each[RANK] for each in group], op=hvd.Adasum)
    for got, inputs in zip(results, group, strict=True):
        np.testing.assert_allclose(got, model.adasum(inputs), atol=1e-9)
        assert len({part.tobytes() for part in hvd.allgather(got[None])}) == 1
    assert list(hvd.allreduce(np.eye(SIZE, dtype="f2")[RANK], op=hvd.Adasum)) == [1] * SIZE
    assert hvd.allreduce(np.float32(3), op=hvd.Adasum, postscale_factor=2) == 6
    assert hvd.allreduce(0.0, op=hvd.Adasum) == 0
    refused(ValueError, "not defined for int64", hvd.allreduce, 1, op=hvd.Adasum)
    if IS_LAST:
        assert hvd.allreduce(5.0, op=hvd.Adasum) == 5
    hvd.join()


def check_process_sets_come_and_go():
    first, second = hvd.add_process_set([0]), hvd.add_process_set(hvd.ProcessSet([LAST]))
    assert str(first) == "ProcessSet(process_set_id=1, ranks=[0], mpi_comm=None)"
    assert (second.process_set_id, second.size(), second.included()) == (2, 1, IS_LAST)
    if IS_LAST:
        assert second.rank() == 0
        assert hvd.broadcast(7, LAST, process_set=second) == 7
        refused(ValueError, "the root must be", hvd.broadcast, 7, 0, process_set=second)
        refused(
            NotImplementedError, "global", hvd.allreduce, 1.0, op=hvd.Adasum, process_set=second
        )
    else:
        refused(ValueError, "is not in", second.rank)
        refused(ValueError, "is not in the set", hvd.barrier, second)
    for ranks, text in [
        ([0], "exists already"),
        (range(SIZE), "exists already"),
        ([RANK], "Mismatched process sets"),
        ([SIZE], "different ranks from 0"),
        ([0, 0], "different ranks from 0"),
        ([], "one or more"),
        (["0"], "whole-number"),
    ]:
        refused(ValueError, text, hvd.add_process_set, ranks)
    assert hvd.remove_process_set(first)
    assert (first.process_set_id, first.size(), first.rank()) == (None, None, None)
    assert not hvd.remove_process_set(first)
    assert not hvd.remove_process_set(hvd.global_process_set)
    assert hvd.add_process_set(first).process_set_id == 1
    assert hvd.remove_process_set(first) and hvd.remove_process_set(second)


def check_objects():
    assert hvd.broadcast_object((lambda: RANK + 40) if IS_LAST else None, LAST)() == LAST + 40
    assert hvd.broadcast_object(None if RANK == 0 else "ignored") is None
    texts = ["x" * 10 ** (rank % 6) for rank in range(SIZE)]
    assert hvd.allgather_object(texts[RANK]) == texts


def check_an_object_that_cannot_be_pickled_fails_on_every_rank():
    culprit = threading.Lock() if IS_LAST else None
    for function, arguments in [(hvd.broadcast_object, [LAST]), (hvd.allgather_object, [])]:
        if IS_LAST:
            refused(TypeError, "pickle", function, culprit, *arguments)
        else:
            refused(hvd.HorovodInternalError, f"Rank {LAST} could not", function, None, *arguments)
