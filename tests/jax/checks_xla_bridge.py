"""The parts of the calling convention in csrc/bridges/xla.h that only TensorFlow uses."""

import jax
import numpy as np
import pytest
from jax_cases import RANK, RANKS, SIZE

import roundel.jax as rd

NUMBER = np.int32(0)


def call(tensors, results, **attributes):
    """Orders with a small tensor in place of a token."""
    types = [jax.typeof(each) for each in (*results, NUMBER)]
    target = jax.ffi.ffi_call("roundel", types, has_side_effect=True)
    *outputs, order = jax.device_get(target(*tensors, np.int32(7), **attributes))
    assert order == 0
    return outputs


def check_queries():
    first = rd.add_process_set([0])
    for kind, process_set, expected in [
        ("rank", 0, RANK),
        ("local_rank", 0, RANK),
        ("local_size", 0, SIZE),
        ("size", 0, SIZE),
        ("size", first.process_set_id, 1),
        ("process_set_included", first.process_set_id, RANK == 0),
        ("process_set_included", 99, -3),
    ]:
        assert call([], [NUMBER], kind=kind, process_set=np.int32(process_set)) == [expected]
    rd.remove_process_set(first)


def check_sparse_gather_and_join():
    (rows,) = call([np.int32([RANK])], [np.zeros(SIZE, np.int32)], kind="sparse_gather")
    assert rows.tolist() == list(RANKS)
    (last,) = call([], [NUMBER], kind="join")
    assert rd.allgather_object(last) == [last] * SIZE
    assert last in RANKS


def check_a_result_of_the_wrong_shape_fails_on_that_rank_alone():
    mine = np.int32([RANK])
    if RANK == 0:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"compiled for .* shape \(1,\)"):
            call([mine], [mine], kind="allgather", name="allgather.misfit")
    else:
        assert rd.allgather(mine, name="misfit").tolist() == list(RANKS)


def check_malformed_calls():
    tiny = np.zeros(1, jax.numpy.float8_e5m2)
    for message, tensors, results, attributes in [
        ('no kind "shutdown"', [], [], {"kind": "shutdown"}),
        ("an int32 scalar", [], [], {"kind": "rank"}),
        ("No process set has the id 99", [], [NUMBER], {"kind": "size", "process_set": 99}),
        ("one result per tensor", [NUMBER], [], {"kind": "allreduce"}),
        ("op must be", [NUMBER], [NUMBER], {"kind": "allreduce", "op": 6}),
        ('"prescale" .* wrong type', [NUMBER], [NUMBER], {"kind": "allreduce", "prescale": "2"}),
        ("8-bit floats", [tiny], [tiny], {"kind": "broadcast"}),
    ]:
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"INVALID_ARGUMENT: .*{message}"):
            call(tensors, results, **attributes)
