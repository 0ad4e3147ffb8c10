"""What only a pretend device can show: the order of streams, and the calls of the back end."""

import contextlib
import io
import os
import re
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import checks_devices
import pretend_gpu
import pytest
import torch
from pretend_gpu import calls, machine, running, runtime, watching
from torch_support import RANK, RANK_SUM, SIZE, network, same, sgd

import roundel.torch as hvd
from roundel._native import Route
from roundel.core import world


@contextlib.contextmanager
def new_world(environ=None, **facts):
    """Gives what this rank writes to stderr."""
    hvd.shutdown()
    with (
        mock.patch.dict(vars(machine), facts),
        mock.patch.dict(os.environ, environ or {}),
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        hvd.init()
        calls.clear()
        yield stderr
        hvd.shutdown()
    hvd.init()


def use_every_kind():
    checks_devices.check_work_on_other_streams()
    checks_devices.check_training()
    with runtime.stream(runtime.Stream()):
        checks_devices.check_uneven_scatters()
        checks_devices.check_float16_neither_overflows_nor_underflows()
        same(hvd.broadcast_(torch.full((2, 3), RANK).t(), 1), torch.full((3, 2), 1))
        mine = torch.ones(3)
        handle = hvd.allreduce_async_(mine, op=hvd.Sum)
        while not hvd.poll(handle):
            time.sleep(0.001)
        assert mine.sum() == 3 * SIZE


def check_streams_wait_for_each_other():
    with watching() as faults:
        use_every_kind()
    assert faults == []


def check_discarded_gradients_are_waited_for():
    with watching() as faults:
        model = network()
        optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
        model(torch.ones(3, dtype=torch.float64)).sum().backward()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.zero_grad(set_to_none=False)
    assert faults == []


def check_the_watch_finds_what_is_left_out():
    for owner, name, fault in [
        (pretend_gpu.Stream, "wait_event", "doesn't wait"),
        (torch.Tensor, "record_stream", "allocator"),
    ]:
        with mock.patch.object(owner, name), watching() as faults:
            hvd.allreduce(torch.ones(2)).sum()
        assert any(fault in each for each in faults)


def check_a_busy_device_leads_to_larger_batches():
    hvd.allreduce(torch.ones(1))
    calls.clear()
    with tempfile.TemporaryDirectory() as own:
        folder = Path(hvd.broadcast_object(own))
        running.clear()
        tensors = [torch.ones(5, dtype=dtype) for dtype in [torch.float32, torch.int64] * 50]
        handles = [hvd.allreduce_async_(tensor, op=hvd.Sum) for tensor in tensors]
        # A barrier would wait behind them.
        (folder / str(RANK)).touch()
        while len(list(folder.iterdir())) < SIZE:
            time.sleep(0.01)
        running.set()
        hvd.barrier()
    for handle in handles:
        assert (hvd.synchronize(handle) == SIZE).all()
    assert sum(elements for _, _, elements in calls) == 500
    assert len(calls) <= 2 * 4  # For each dtype, three batches at most and then all the rest.


def check_what_the_back_end_is_given():
    hvd.allreduce(torch.ones(1))
    calls.clear()
    hvd.grouped_allreduce([torch.ones(2), torch.ones(SIZE).half(), torch.ones(3)])
    expected = [("allreduce", torch.float32, 5), ("scatter", torch.float32, SIZE)]
    assert sorted(calls, key=str) == sorted([*expected, ("gather", torch.uint8, 2)], key=str)
    calls.clear()
    for dtype, op in (torch.int16, hvd.Sum), (torch.complex64, hvd.Sum), (torch.float32, hvd.Max):
        hvd.allreduce(torch.ones(2, dtype=dtype), op=op)
    assert calls == []


def check_capturing_a_graph_is_refused():
    capturing = mock.patch.dict(vars(machine), is_capturing=True)
    with capturing, pytest.raises(RuntimeError, match="outside the graph"):
        hvd.allreduce(torch.ones(1))


def check_reasons_for_host_memory():
    for reason in [
        {"gpus": 1},
        {"gpus": 8 * RANK},
        {"environ": {"ROUNDEL_DEVICE_OPERATIONS": "host"}},
    ]:
        with new_world(**reason) as stderr:
            is_stated = "host memory for PyTorch" in stderr.getvalue()
            assert is_stated == (RANK == 0 and "gpus" in reason)
            assert Route.TORCH not in world.current.routes
            assert hvd.allreduce(torch.tensor(RANK), op=hvd.Sum) == RANK_SUM
            assert calls == []


def check_a_script_that_puts_all_ranks_on_one_device():
    with new_world(all_use_one=True) as stderr:
        use_every_kind()
        assert stderr.getvalue().count("use_device") == (RANK == 0)
        assert Route.TORCH in world.current.routes
        assert calls == []


def check_a_back_end_that_fails_its_trial_gives_way_to_gloo():
    causes = {"raises on rank 1": r"rank 1 .*unhandled system", "corrupts": "came out wrong"}
    for fault, cause in causes.items():
        with new_world(fault=fault) as stderr:
            checks_devices.check_uneven_scatters()
            assert ("abort", None, 0) in calls
            warning = re.search(f"NCCL failed its trial.*{cause}", stderr.getvalue())
            assert bool(warning) == (RANK == 0)


def check_a_rank_alone_needs_no_communicator():
    with new_world():
        sets = [hvd.add_process_set([rank]) for rank in range(SIZE)]
        mine = torch.arange(6.0).view(3, 2).half()
        for operation in hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter:
            same(operation(mine, process_set=sets[RANK]), mine)
        same(hvd.broadcast(mine, RANK, process_set=sets[RANK]), mine)
        assert calls == []
        hvd.barrier()  # The first rank to shut down would fail the others' operations.


def check_joining_before_any_operation():
    with new_world() as stderr:
        assert ("NCCL for PyTorch" in stderr.getvalue()) == (RANK == 0)
        checks_devices.check_a_joined_rank_changes_nothing()
        assert calls


def check_shutdown_lets_queued_work_finish():
    with new_world():
        running.clear()
        hvd.allreduce(torch.ones(1))
        threading.Timer(0.3, running.set).start()
        hvd.shutdown()
        assert [name for name, _, _ in calls] == ["allreduce"] * 3 + ["shutdown"]
