"""NCCL on XLA's stream: the real nccl4py and engine, over the stand-in GPU and its NCCL."""

import contextlib
import io
import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stand_in_gpu as gpu
from jax_cases import RANK, RANKS, ROOT, SIZE, all_close, close, everything, inputs, results

import roundel.jax as rd
from roundel._native import Kind, Route
from roundel.core import world
from roundel.core.transports import nccl
from roundel.core.transports.cuda import Gpu

jax.ffi.register_ffi_target(gpu.TARGET, jax.ffi.pycapsule(gpu.handler))
CALLS, COPIED = gpu.variable("nccl_calls"), gpu.variable("copied_bytes")


@gpu.in_use()
def through(function, *arguments):
    """The results of a compiled call, and the way that its tensors took."""
    CALLS.value = COPIED.value = 0
    found = jax.device_get(jax.jit(lambda *each: function(*each))(*arguments))
    ways = ["nccl"] * bool(CALLS.value) + ["host"] * bool(COPIED.value)
    return found, " and ".join(ways)


def start_again():
    """Returns what `init` prints."""
    rd.barrier()
    rd.shutdown()
    assert gpu.variable("nccl_communicators").value == 0
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        rd.init()
    return printed.getvalue()


def check_all_operations_are_right():
    found, way = through(everything, inputs())
    all_close(found, results())
    assert way == "nccl and host"


def check_what_nccl_does_as_the_engine_would_stays_on_the_gpu():
    mine, total = np.arange(2 * SIZE) + RANK, SIZE * np.arange(2 * SIZE) + sum(RANKS)
    mixed = [mine.astype(np.int32), np.ones((0, 2), np.float32), mine.astype(np.float32)]
    odd = jnp.full(3, RANK, jnp.bfloat16)

    def step(mixed, odd):
        return [
            *rd.allreduce(mixed, op=rd.Sum),
            rd.allreduce(mixed[2]),
            rd.reducescatter(mixed[2]),
            rd.broadcast(odd, ROOT),
            rd.allgather(odd),
        ]

    found, way = through(step, mixed, odd)
    expected = [total, mixed[1], total, total / SIZE, np.split(total / SIZE, SIZE)[RANK]]
    for each, wanted in zip(found, [*expected, [ROOT] * 3, np.repeat(RANKS, 3)], strict=True):
        close(each.astype(np.float32), wanted)
    assert way == "nccl"
    with jax.enable_x64():
        found, way = through(lambda x: rd.allreduce(x, op=rd.Sum), [np.int64(2**40), 1 + 2.0**-40])
    assert (found, way) == ([SIZE * 2**40, SIZE * (1 + 2.0**-40)], "nccl")


def check_the_rest_goes_through_host_memory():
    pair = rd.add_process_set([0, 1] if SIZE > 2 else [0])

    def step(x):
        return [
            rd.allreduce([x, jnp.float16(60000)])[1],
            rd.allreduce(jnp.int32(7)),
            rd.allreduce(x, op=rd.Max)[0],
            rd.allreduce(x, op=rd.Sum, prescale_factor=2.0)[0],
            rd.allreduce(x, op=rd.Sum, postscale_factor=3.0)[0],
            rd.reducescatter(jnp.ones(SIZE + 1))[0],
            rd.alltoall(x)[0],
            rd.allreduce(x, process_set=pair)[0] if pair.included() else 1,
        ]

    assert through(step, jnp.ones(SIZE)) == ([60000, 7, 1, 2 * SIZE, 3 * SIZE, 1, 1, 1], "host")
    rd.barrier()
    rd.remove_process_set(pair)


def check_a_joined_rank_adds_zeros():
    if RANK != 0:
        found, way = through(rd.allreduce, [jnp.full(100, 1.0 * SIZE), jnp.full(3, 2.0 * SIZE)])
        close(np.concatenate(found), [SIZE - 1] * 100 + [2 * SIZE - 2] * 3)
        assert way == "nccl"
    rd.join()
    assert gpu.variable("allocations").value == 0


def check_ranks_that_disagree_get_an_error_and_go_on():
    with pytest.raises(jax.errors.JaxRuntimeError, match="Mismatched shapes"):
        through(rd.allreduce, jnp.ones(RANK + 1))
    rd.barrier()
    with pytest.raises((jax.errors.JaxRuntimeError, rd.HorovodInternalError), match="directly"):
        through(rd.allreduce, 1.0) if RANK else rd.allreduce(1.0)
    rd.barrier()
    assert through(rd.allreduce, 1.0) == (1, "nccl")


def check_a_batch_from_two_streams_waits_for_both():
    transport = nccl.NcclTransport(world.current.engine)
    _, unique_id = transport.open(makes_id=True)
    transport.connect(rd.broadcast_object(unique_id), RANK, SIZE)
    first, second = Gpu(0), Gpu(0)
    # Each tensor becomes zeros only when its own stream runs.
    with first.zeros(16) as one, second.zeros(16) as other:
        tensors = [("int32", [4], one), ("int32", [4], other)]
        batch = types.SimpleNamespace(kind=Kind.ALLREDUCE, op=rd.Sum, root=0, inputs=tensors)
        batch.outputs, batch.tokens = tensors, [first.stream, second.stream]
        transport.run(batch)
        assert first.is_idle(first.stream) and second.is_idle(second.stream)
        for address in (one, other):
            assert not first.download(address, np.ones(4, np.int32)).any()
    transport.close(failed=False)
    start_again()


def check_a_failed_start_is_loud_and_leaves_all_ranks_on_the_host_path():
    last = RANK == SIZE - 1
    on_last = rf"On rank {SIZE - 1} \(.+\): "
    for fault, message in [
        (gpu.setting(nccl_bias=last), on_last + "a test allreduce gave .* through NCCL and "),
        (gpu.setting(shares_gpu=1), r"Ranks 0 \(.+\) and 1 \(.+\) share a GPU"),
        (gpu.setting(nccl_error=2), r"more: NCCL reports SystemError"),
        (mock.patch.object(nccl, "missing", lambda: last and "absent"), on_last + "absent"),
    ]:
        with fault:
            printed = start_again()
        assert RANK or re.search(f"{message}.*\n.*through host memory instead", printed), printed
        assert Route.STREAM not in world.current.routes
        assert through(rd.allreduce, 1.0) == (1, "host")
    assert "can't be used" not in start_again()
    assert through(rd.allreduce, 1.0) == (1, "nccl")


def check_a_program_on_another_gpu_ends_the_job_with_the_fix():
    with (
        gpu.setting(xla_gpu=1),
        pytest.raises(jax.errors.JaxRuntimeError, match=r"runs on another. Call hvd.use_device"),
    ):
        through(rd.allreduce, 1.0)
    rd.shutdown()
    rd.init()
