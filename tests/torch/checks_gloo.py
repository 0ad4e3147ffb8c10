"""Gloo between hosts: what tests/transports doesn't ask of every transport."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed
from torch_support import RANK, RANK_SUM, SIZE, normal, ranks_agree, same

import roundel.torch as hvd
from roundel.core import world

LISTENING = "0A"
LOOPBACK = "0100007F"


def listeners():
    """The address and port of each TCP socket on which this process listens."""
    links = {os.path.realpath(each).rpartition("/")[2] for each in Path("/proc/self/fd").iterdir()}
    tables = Path("/proc/self/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [r[1].split(":") for r in rows if r[3] == LISTENING and f"socket:[{r[9]}]" in links]


def sum_of_ranks():
    return hvd.allreduce(torch.tensor(RANK), op=hvd.Sum).item()


def check_small_and_large_sums_have_the_same_bits_everywhere():
    assert world.current.transport == "gloo"
    for count in (5, 3000, 50_001):
        parts = [(normal(rank, count) * 10**rank).float() for rank in range(SIZE)]
        result = hvd.allreduce(parts[RANK], op=hvd.Sum)
        torch.testing.assert_close(result, sum(parts), atol=1e-3, rtol=1e-5)
        assert ranks_agree([result])


def check_only_loopback_is_open():
    assert sum_of_ranks() == RANK_SUM
    assert {address for address, _ in listeners()} == {LOOPBACK}


def check_a_script_may_use_torch_distributed():
    assert not torch.distributed.is_initialized()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = hvd.broadcast_object(f"file://{folder}/store")
        torch.distributed.init_process_group("gloo", store, rank=RANK, world_size=SIZE)
        handle, theirs = hvd.allreduce_async(torch.ones(9000), op=hvd.Sum), torch.ones(2)
        torch.distributed.all_reduce(theirs)
        same(hvd.synchronize(handle)[:2], theirs)
        torch.distributed.destroy_process_group()
        assert sum_of_ranks() == RANK_SUM


def check_a_forked_child_may_exit_in_the_normal_way():
    assert sum_of_ranks() == RANK_SUM
    if (child := os.fork()) == 0:
        raise SystemExit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert sum_of_ranks() == RANK_SUM


def check_a_set_forms_although_rank_0_has_left():
    members = hvd.add_process_set(range(1, SIZE))
    if RANK:
        handle = hvd.allreduce_async(torch.tensor(RANK), op=hvd.Sum, process_set=members)
    hvd.barrier()
    if RANK:
        assert hvd.synchronize(handle) == RANK_SUM
    hvd.shutdown()
    hvd.init()


def check_shutdown_leaves_nothing_open():
    counts = []
    for _ in range(3):
        assert sum_of_ranks() == RANK_SUM
        hvd.shutdown()
        assert listeners() == []
        counts.append([len(list(Path("/proc/self", each).iterdir())) for each in ("fd", "task")])
        hvd.init()
    assert counts[0][0] == counts[-1][0]
    assert counts[-1][1] <= counts[0][1] + 1  # A thread may be listed for a moment after its end.
