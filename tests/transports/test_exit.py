"""However a job on several hosts ends, it ends."""

import textwrap

import jobs
import pytest

START = """
import os, signal, sys, time, numpy as np, roundel.numpy as hvd
hvd.init()
RANK, LAST = hvd.rank(), hvd.size() - 1
assert hvd.allreduce(np.ones(100_000), op=hvd.Sum)[-1] == hvd.size()
"""
LIBRARIES = ["mpich", pytest.param("openmpi", marks=pytest.mark.cluster)]
# Unlike mpiexec, srun leaves the other tasks running when one fails.
PLUGINS = {"mpich": "pmi2", "openmpi": "pmix", "gloo": "none"}
# On UCX, its default, MPICH 5.0 may crash as it sends to a dead rank.
OVER_OFI = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}


def mpiexec(library, source):
    options = {"hosts": [1, 1], "mpi": library, "launcher": ["mpiexec", "-n", 2], "timeout": 60}
    return jobs.script(2, START + textwrap.dedent(source), **options)


def srun(lab, transport, source, env=None):
    launcher = ["srun", "-N2", "-n4", f"--mpi={PLUGINS[transport]}"]
    library = None if transport == "gloo" else transport
    options = {"lab": lab, "mpi": library, "launcher": launcher, "timeout": 90, "env": env}
    job = jobs.script(4, START + textwrap.dedent(source), **options)
    assert lab.processes() == []
    return job


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "source",
    [
        "time.sleep(RANK * 0.5)",
        "from mpi4py import MPI; MPI.Finalize()",
        """
        if not (child := os.fork()):
            try:
                hvd.barrier()
            except hvd.HorovodInternalError:
                sys.exit(7)
        assert os.waitpid(child, 0)[1] == 7 << 8
        assert hvd.allreduce(np.ones(100_000), op=hvd.Sum)[-1] == 2
        """,
    ],
    ids=["one rank lingers", "the script finalizes", "a forked child exits"],
)
def test_a_clean_job_ends_with_one_line_on_stderr(library, source):
    job = jobs.succeeded(mpiexec(library, source))
    assert (job.stdout, len(job.stderr.splitlines())) == ("", 1), job.stderr


RAISES = """
    from mpi4py import MPI
    if RANK == LAST:
        raise KeyError("the cause")
    MPI.COMM_WORLD.Barrier()
"""


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_rank_that_raises_ends_those_that_wait_in_mpi(library):
    job = mpiexec(library, RAISES)
    assert job.returncode != 0 and "KeyError: 'the cause'" in job.stderr


@pytest.mark.parametrize("library", ["mpich", "openmpi"])
def test_under_srun_too(lab, library):
    job = srun(lab, library, RAISES)
    assert job.returncode != 0 and "KeyError: 'the cause'" in job.stderr


KILLED = """
    if RANK == LAST:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    values = np.zeros(4 << 20, "f4")
    try:
        while True:
            hvd.allreduce_(values)
    except hvd.HorovodInternalError as error:
        print(f"told: {error}", flush=True)
"""


@pytest.mark.parametrize("transport", ["mpich", "gloo"])
def test_a_rank_killed_in_a_transfer_fails_all_others(lab, transport):
    job = srun(lab, transport, KILLED, OVER_OFI)
    told = [line for line in job.stdout.splitlines() if line.startswith("told: ")]
    assert job.returncode != 0 and len(told) == 3, job.stdout + job.stderr
    assert all("rank 3" in line.lower() for line in told), told


def test_the_launcher_names_it_whether_or_not_mpich_crashes_its_peer(lab):
    source = START + textwrap.dedent(KILLED)
    job = jobs.script(4, source, hosts=[2, 2], lab=lab, mpi="mpich", flags=["--mpi"], timeout=90)
    assert job.returncode != 0 and "ank 3 on n2 was killed by SIGALRM" in job.stderr, job.stderr


def test_with_open_mpi_it_ends_the_whole_step(lab):
    job = srun(lab, "openmpi", KILLED)
    assert job.returncode != 0 and "task 3: Alarm clock" in job.stderr


@pytest.mark.slow
def test_a_whole_host_that_is_killed_fails_the_other():
    # The shell hides the death from the launcher, which would end the survivor.
    source = START + textwrap.dedent(KILLED)
    hidden = ["sh", "-c", '"$@" || true', "sh"]
    job = jobs.script(2, source, hosts=[1, 1], flags=["--gloo", *hidden], timeout=60)
    assert "told: " in job.stdout and "rank 1" in job.stdout.lower(), job.stdout + job.stderr
