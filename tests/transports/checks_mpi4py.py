"""A script that uses mpi4py itself. Needs ranks 0 and 1 on one host, and 2 and 3 on another."""

import contextlib
import threading

import numpy as np
import pytest
from mpi4py import MPI

import roundel.numpy as hvd
from roundel.core import world

hvd.init()
WORLD = MPI.COMM_WORLD
RANK = WORLD.rank


@contextlib.contextmanager
def in_place_of_the_world():
    hvd.shutdown()
    yield
    WORLD.Barrier()
    hvd.shutdown()
    hvd.init()


def ranks_in(process_set=hvd.global_process_set):
    """The members, by their ranks in COMM_WORLD."""
    members = list(hvd.allgather(RANK, process_set=process_set))
    total = hvd.allreduce(np.full(100_000, RANK), op=hvd.Sum, process_set=process_set)
    assert (total == sum(members)).all()
    return members


def check_the_two_agree():
    assert (hvd.rank(), hvd.size(), world.require().transport) == (RANK, 4, "mpi")
    assert hvd.mpi_built() and hvd.mpi_enabled() and hvd.mpi_threads_supported()
    assert hvd.gloo_built() and not hvd.gloo_enabled()


def check_the_scripts_calls_never_mix_with_ours():
    anything = WORLD.Irecv(np.zeros(1 << 20, "u1"), MPI.ANY_SOURCE, MPI.ANY_TAG)
    sums = []

    def use_mpi():
        for step in range(20):
            values = np.full(50_000, step + RANK, "f4")
            WORLD.Allreduce(MPI.IN_PLACE, values)
            sums.append(values[-1])

    thread = threading.Thread(target=use_mpi)
    thread.start()
    for _ in range(20):
        assert (hvd.allreduce(np.full(50_000, -1, "f4"), op=hvd.Sum) == -4).all()
    thread.join()
    assert sums == [4 * step + 6 for step in range(20)]
    assert not anything.Test()
    anything.Cancel()
    anything.Wait()


def check_a_communicator_is_the_world_in_its_own_order():
    with in_place_of_the_world():
        comm = WORLD.Split(RANK % 2, key=-RANK)
        hvd.init(comm)
        assert hvd.global_process_set.mpi_comm is comm
        assert (hvd.rank(), hvd.size()) == (comm.rank, 2)
        comm.Free()
        assert ranks_in() == [2 + RANK % 2, RANK % 2]
    assert hvd.global_process_set.mpi_comm is None


def check_a_world_of_listed_ranks_leaves_the_others_out():
    with in_place_of_the_world():
        if RANK != 1:
            hvd.init([3, 0, 2])
            assert world.require().transport == "mpi"
            assert ranks_in() == [3, 0, 2]


def check_each_part_of_a_split_becomes_a_process_set():
    with in_place_of_the_world():
        parity = hvd.ProcessSet(WORLD.Split(RANK % 2))
        last_three = hvd.ProcessSet(WORLD.Split(0 if RANK else MPI.UNDEFINED))
        listed = hvd.ProcessSet([0, 3])
        hvd.init(WORLD, [parity, last_three, listed])
        ids = [each.process_set_id for each in (parity, last_three, listed)]
        assert ids == [1 + RANK % 2, 3, 4]
        assert ranks_in(parity) == parity.ranks == [RANK % 2, 2 + RANK % 2]
        assert last_three.ranks == [1, 2, 3]
        assert RANK == 0 or ranks_in(last_three) == [1, 2, 3]


def check_a_bad_communicator_is_refused_and_a_corrected_init_works():
    half = WORLD.Split(RANK // 2)
    with pytest.raises(NotImplementedError, match="can't be added later"):
        hvd.add_process_set(hvd.ProcessSet(half))
    with in_place_of_the_world():
        for error, text, comm, sets in [
            (ValueError, "intracommunicator", MPI.COMM_NULL, []),
            (ValueError, "intracommunicator", half.Create_intercomm(0, WORLD, ~RANK & 2), []),
            (NotImplementedError, "needs a communicator as `comm`", None, [half]),
            (ValueError, "exists already", WORLD, [WORLD]),
            (ValueError, "must be in `comm`", half, [WORLD]),
            (ValueError, "and must pass it", WORLD, [half if RANK else MPI.COMM_NULL]),
            (ValueError, r"rank 3 passed \[\[3\]\]", WORLD, [[3] if RANK == 3 else half]),
        ]:
            with pytest.raises(error, match=text):
                hvd.init(comm, [hvd.ProcessSet(each) for each in sets])
            assert not hvd.is_initialized()
