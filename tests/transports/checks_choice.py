"""The choice of a transport. Needs mpiexec, and one rank on each of host0 and host1."""

import contextlib
import io
import os
import sys
import threading
from unittest import mock

import pytest

import roundel.numpy as hvd
from roundel.core import world

hvd.init()
RANK = hvd.rank()


@contextlib.contextmanager
def having(variables=None, without=()):
    """Between a shutdown and the next `init`, this rank has those variables and lacks packages."""
    hvd.shutdown()
    hidden = {name: sys.modules[name] for name in without if name in sys.modules}
    sys.modules.update(dict.fromkeys(without))
    with mock.patch.dict(os.environ, variables or {}):
        yield
    hvd.shutdown()
    for name in without:
        del sys.modules[name]
    sys.modules.update(hidden)
    assert [thread.name for thread in threading.enumerate()] == ["MainThread"]
    hvd.init()


def chosen():
    """The transport and what was logged."""
    with contextlib.redirect_stderr(io.StringIO()) as logged:
        hvd.init()
    assert hvd.allreduce(1, op=hvd.Sum) == 2
    return world.require().transport, logged.getvalue()


def refusal(error):
    with pytest.raises(error) as caught:
        hvd.init()
    assert not hvd.is_initialized()
    return str(caught.value)


def check_mpi_comes_first_and_rank_0_says_so():
    line = "roundel: 2 ranks on 2 hosts: MPICH between hosts, shared memory within each\n"
    with having({"HOROVOD_LOG_HIDE_TIME": "1"}):
        assert chosen() == ("mpi", line * (RANK == 0))
    with having({"HOROVOD_LOG_LEVEL": "ERROR"}):
        assert chosen() == ("mpi", "")
    assert "torch" not in sys.modules


def check_ranks_that_ask_for_different_transports_are_named():
    with having({"HOROVOD_CPU_OPERATIONS": ["MPI", "gloo"][RANK]}):
        assert "MPI on rank 0 (host0); Gloo on rank 1 (host1)" in refusal(ValueError)


def check_without_any_transport_the_error_names_hosts_and_commands():
    with having(without=[["mpi4py"], ["torch"]][RANK]):
        heading, mpi, gloo = refusal(hvd.HorovodInternalError).splitlines()
    assert "needs MPI or Gloo" in heading
    assert mpi.startswith("  MPI: on host0, ") and "pip install mpi4py mpich" in mpi
    assert gloo.startswith("  Gloo: on host1, ") and "pip install torch" in gloo


def check_a_transport_that_was_asked_for_is_never_replaced():
    with having({"HOROVOD_CPU_OPERATIONS": "mpi"}, without=["mpi4py"] * RANK):
        assert "MPI was asked for, and can't be used" in refusal(hvd.HorovodInternalError)


def check_one_host_without_mpi4py_turns_all_to_gloo():
    with having(without=["mpi4py"] * RANK):
        transport, logged = chosen()
        assert (transport, "Gloo between hosts" in logged) == ("gloo", RANK == 0)
        assert hvd.gloo_enabled()


def check_what_one_rank_asks_for_holds_for_all():
    with having({"HOROVOD_CONTROLLER": "gloo"} if RANK else {}):
        assert chosen()[0] == "gloo"
    with having({"HOROVOD_CONTROLLER": "gloo", "HOROVOD_CPU_OPERATIONS": "mpi"}):
        assert chosen()[0] == "mpi"
