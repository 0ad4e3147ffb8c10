"""What only matters between hosts. The checks of tests/numpy are the rest of the suite."""

import os

import numpy as np
import pytest

import roundel.numpy as hvd
from roundel.core import world

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
HOST_OF = world.require().membership.host_of
HOSTS = [[rank for rank in range(SIZE) if HOST_OF[rank] == host] for host in sorted(set(HOST_OF))]
MIB = 1 << 20


def exercise(process_set):
    """Each kind of operation, on values whose sums are exact."""
    members, me, options = process_set.ranks, process_set.rank(), {"process_set": process_set}
    count = len(members)
    for length in (1, 50_001):
        ramp = np.arange(count * length, dtype="f8")
        total = count * ramp + sum(members)
        assert np.array_equal(hvd.allreduce(ramp + RANK, op=hvd.Sum, **options), total)
        assert np.array_equal(hvd.allreduce(ramp + RANK, op=hvd.Max, **options), ramp + members[-1])
        rows = hvd.reducescatter(ramp + RANK, op=hvd.Sum, **options)
        assert np.array_equal(rows, np.split(total, count)[me])
        assert np.array_equal(
            hvd.broadcast(ramp + RANK, members[-1], **options), ramp + members[-1]
        )
        gathered = hvd.allgather(np.full(me * length, RANK, "i2"), **options)
        assert np.array_equal(gathered, np.repeat(members, np.arange(count) * length))
        mine = np.split(ramp, count)[me]
        expected = np.concatenate([mine + rank for rank in members])
        assert np.array_equal(hvd.alltoall(ramp + RANK, **options), expected)


def check_the_job_is_the_one_that_was_asked_for():
    assert world.require().transport == os.environ["EXPECTED_TRANSPORT"]
    assert len(HOSTS) == int(os.environ["EXPECTED_HOSTS"])
    neighbours = HOSTS[HOST_OF[RANK]]
    assert (hvd.local_rank(), hvd.local_size()) == (neighbours.index(RANK), len(neighbours))
    peers = [host[hvd.local_rank()] for host in HOSTS if len(host) > hvd.local_rank()]
    assert (hvd.cross_rank(), hvd.cross_size()) == (peers.index(RANK), len(peers))
    assert hvd.is_homogeneous() == (len({len(host) for host in HOSTS}) == 1)


def check_process_sets_on_one_host_and_across_hosts():
    shapes = [
        HOSTS[0],
        HOSTS[-1],
        [host[0] for host in HOSTS],
        [host[-1] for host in HOSTS],  # Without the hosts' leaders.
        [rank for host in HOSTS[1:] for rank in host],  # Without the first host.
        [HOSTS[0][-1], *HOSTS[-1]],
    ]
    subsets = sorted({tuple(sorted(set(ranks))) for ranks in shapes} - {(), tuple(range(SIZE))})
    sets = [hvd.add_process_set(ranks) for ranks in subsets]
    for process_set in sets:
        if process_set.included():
            exercise(process_set)
    for process_set in sets:
        hvd.remove_process_set(process_set)


def check_a_removal_does_not_overtake_what_waits_in_the_set():
    for ranks in [host for host in HOSTS if 1 < len(host) < SIZE][:2]:
        process_set = hvd.add_process_set(ranks)
        if ranks[-1] == RANK:
            handle = hvd.allreduce_async(np.ones(1), process_set=process_set)
        hvd.remove_process_set(process_set)
        if ranks[-1] == RANK:
            with pytest.raises(hvd.HorovodInternalError, match="removed before all its ranks came"):
                hvd.synchronize(handle)


def check_a_whole_host_may_join():
    for joined in (HOSTS[0], HOSTS[-1]):
        active = [rank for rank in range(SIZE) if rank not in joined]
        for length in (1, 100_000) * (RANK in active):
            mine = np.full(length, RANK + 1, "f4")
            total = sum(active) + len(active)
            assert (hvd.allreduce(mine, op=hvd.Sum) == total).all()
            assert (hvd.allreduce(mine, op=hvd.Min) == active[0] + 1).all()
            np.testing.assert_allclose(hvd.allreduce(mine), total / SIZE, rtol=1e-6)
            with pytest.raises(hvd.HorovodInternalError, match="called join"):
                hvd.allgather(mine)
        last = hvd.join()
        assert last in (active or joined)
        assert len(set(hvd.allgather(last))) == 1


def check_messages_of_many_chunks():
    # The period is prime, so that no chunk equals another.
    ramp = np.resize(np.arange(100_003, dtype="i4"), (6 * MIB // SIZE + 1) * SIZE)
    mine, total = ramp + RANK, SIZE * ramp + sum(range(SIZE))
    assert mine.nbytes > 24 * MIB
    assert np.array_equal(hvd.allreduce(mine, op=hvd.Sum), total)
    assert np.array_equal(hvd.allreduce_(mine.astype("f4"), op=hvd.Sum), total)
    assert np.array_equal(hvd.allreduce(mine, op=hvd.Max), ramp + SIZE - 1)
    assert np.array_equal(hvd.reducescatter(mine, op=hvd.Sum), np.split(total, SIZE)[RANK])
    assert np.array_equal(hvd.broadcast(mine, SIZE - 1), ramp + SIZE - 1)
    shares = np.split(ramp, SIZE)[RANK] + np.arange(SIZE, dtype="i4")[:, None]
    assert np.array_equal(hvd.alltoall(mine), shares.ravel())
    gathered = hvd.allgather(mine if RANK == SIZE - 1 else mine[:RANK])
    smaller = [ramp[:rank] + rank for rank in range(SIZE - 1)]
    assert np.array_equal(gathered, np.concatenate([*smaller, ramp + SIZE - 1]))


def check_many_small_operations_at_once():
    """They are fused, except where the dtype, the op or a factor forbids it."""
    ranks = np.arange(SIZE)
    variants = [
        ("f4", {"op": hvd.Sum}, ranks.sum(), SIZE),
        ("f4", {"op": hvd.Sum, "postscale_factor": 0.5}, ranks.sum() / 2, SIZE / 2),
        ("f4", {"op": hvd.Sum, "prescale_factor": 2}, ranks.sum() * 2, SIZE * 2),
        ("i8", {"op": hvd.Sum}, ranks.sum(), SIZE),
        ("f4", {"op": hvd.Max}, ranks.max(), 1),
    ]
    pending = []
    for number in np.random.default_rng(RANK).permutation(400):
        dtype, options, offset, slope = variants[number % 5 if number < 200 else 0]
        base = np.arange(number, number + number * 37 % 701).astype(dtype)
        handle = hvd.allreduce_async(base + RANK, name=f"small {number}", **options)
        pending.append((handle, base * slope + offset))
    for handle, expected in pending:
        assert np.array_equal(hvd.synchronize(handle), expected)


def check_init_after_shutdown():
    transport = world.require().transport
    hvd.shutdown()
    hvd.init()
    assert (hvd.rank(), hvd.size(), world.require().transport) == (RANK, SIZE, transport)
    exercise(hvd.global_process_set)


def check_a_shutdown_on_the_last_host_fails_the_others_and_no_more():
    assert hvd.allreduce(1, op=hvd.Sum) == SIZE
    if RANK != SIZE - 1:
        with pytest.raises(hvd.HorovodInternalError, match="Horovod has been shut down"):
            hvd.allreduce(np.ones(100_000))
    hvd.shutdown()
    hvd.init()
    assert hvd.allreduce(np.ones(100_000), op=hvd.Sum)[-1] == SIZE
