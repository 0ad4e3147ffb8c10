"""Other launchers' variables, and meetings of ranks that only have such variables."""

import os
import queue
import socket
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from roundel.cluster.topology import cap_by_quota
from roundel.core.errors import HorovodInternalError
from roundel.core.rendezvous import connect, handshake, meeting, protocol
from roundel.core.rendezvous.boards import Files
from roundel.core.rendezvous.foreign import detect
from roundel.core.rendezvous.handshake import UnreachableError
from roundel.core.rendezvous.ticket import Ticket


def variables(text):
    return dict(word.split("=") for word in text.split())


BATCH = variables("SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0")
SRUN = BATCH | variables(
    "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=5 SLURM_PROCID=3 SLURM_LOCALID=1 SLURMD_NODENAME=n2 "
    "SLURM_STEP_NODELIST=n[1-3] SLURM_STEP_TASKS_PER_NODE=2(x2),1"
)
HYDRA = variables("PMI_RANK=4 PMI_SIZE=6 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=3")
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in variables("RANK=4 SIZE=6 LOCAL_RANK=1 LOCAL_SIZE=3").items()
}
JSRUN = {name.replace("OMPI_COMM_WORLD", "JSM_NAMESPACE"): n for name, n in OPEN_MPI.items()}
PALS = variables("PALS_RANKID=4 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=3 PMIX_RANK=4")
TORCH = variables("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=x")


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (SRUN, ("srun", 3, 5, 1, 2)),
        (SRUN | variables("PMI_RANK=3 PMI_SIZE=5"), ("srun", 3, 5, 1, 2)),
        (SRUN | variables("PMIX_RANK=3"), ("srun", 3, 5, 1, 2)),
        (SRUN | variables("RANK=0 WORLD_SIZE=5"), ("srun", 3, 5, 1, 2)),
        (SRUN | variables("SLURM_STEP_NODELIST=n[1"), ("srun", 3, 5, 1, None)),
        (SRUN | variables("RANK=7 WORLD_SIZE=10"), ("torchrun", 7, 10, None, None)),
        (SRUN | variables("PMI_RANK=7 PMI_SIZE=10"), ("mpiexec", 7, 10, None, None)),
        (SRUN | HYDRA, ("mpiexec", 4, 6, 1, 3)),
        (BATCH | HYDRA, ("mpiexec", 4, 6, 1, 3)),
        (SRUN | OPEN_MPI, ("mpiexec", 4, 6, 1, 3)),
        (SRUN | TORCH, ("torchrun", 1, 2, 1, 2)),
        (HYDRA | TORCH, ("torchrun", 1, 2, 1, 2)),
        (JSRUN, ("jsrun", 4, 6, 1, 3)),
        (PALS, ("mpiexec", 4, None, 1, 3)),
        (PALS | variables("ROUNDEL_SIZE=6"), ("mpiexec", 4, 6, 1, 3)),
        (variables("RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost"), ("torchrun", 1, 2, 1, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_place(environ, expected):
    task = detect(environ)
    assert (task.launcher, task.rank, task.size, task.local_rank, task.local_size) == expected


@pytest.mark.parametrize(
    "environ",
    [
        {},
        BATCH,
        SRUN | variables("SLURM_STEP_ID=4294967290"),
        SRUN | variables("SLURM_PROCID=0 SLURM_PTY_PORT=1 SLURM_TASK_PID=0"),
        variables("SLURM_STEP_NUM_TASKS=1 PMI_SIZE=1 PMI_RANK=0 HOROVOD_SIZE=1"),
        variables("PALS_RANKID=0 PALS_LOCAL_SIZE=1"),
        variables("WORLD_SIZE=huge RANK=first"),
    ],
)
def test_a_process_that_runs_once_is_a_job_of_one(environ):
    alone = connect(None, 0, environ)
    assert (alone.rank, alone.size, os.fstat(alone.segment_fd).st_size) == (0, 1, 0)
    assert alone.cores == cap_by_quota(len(os.sched_getaffinity(0)))
    alone.close()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(alone.segment_fd)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (variables("HOROVOD_SIZE=4 HOROVOD_RANK=1"), "HOROVOD_SIZE=4.*roundel run -np N"),
        (variables("WORLD_SIZE=4"), "WORLD_SIZE=4.*roundel run -np N"),
        (BATCH | variables("SLURM_PROCID=1"), "SLURM_PROCID=1.*roundel run -np N"),
        (variables("RANK=1 WORLD_SIZE=4"), "rank 1 of 4.*set ROUNDEL_RENDEZVOUS_DIR"),
        (variables("PMI_RANK=0 PMI_SIZE=4"), "rank 0 of 4.*set ROUNDEL_RENDEZVOUS_DIR"),
        (variables("RANK=4 WORLD_SIZE=4"), "rank 4 of 4. A rank must be below"),
        (PALS, "without saying how many.*Export ROUNDEL_SIZE"),
    ],
)
def test_ranks_that_cannot_meet_fail_with_the_fix(environ, message):
    with pytest.raises(HorovodInternalError, match=message):
        connect(None, 60, environ)


@pytest.fixture
def step(tmp_path):
    """Gives the variables of a task of `srun --mpi=none`, on pretend hosts that share a home."""
    job = protocol.new_token()

    def task(rank, **overrides):
        node = f"n{rank // 2 + 1}"
        place = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank % 2, "SLURMD_NODENAME": node}
        rest = {"ROUNDEL_PRETEND_HOST": node, "HOROVOD_GLOO_IFACE": "lo", "HOME": tmp_path}
        merged = SRUN | place | rest | {"SLURM_JOB_ID": job} | overrides
        return {name: str(value) for name, value in merged.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        yield task


def meet(environs, members=None, timeout_s=60):
    """Each rank's membership, closed, or its error."""
    with ThreadPoolExecutor(len(environs)) as pool:
        calls = [pool.submit(connect, members, timeout_s, environ) for environ in environs]
    for call in calls:
        if call.exception() is None:
            call.result().close()
    return [call.exception() or call.result() for call in calls]


def test_two_steps_meet_apart_in_one_folder_and_leave_nothing(step, tmp_path):
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    world = meet([step(rank, SLURM_STEP_ID=number) for number in (0, 1) for rank in range(5)])
    assert [(each.rank, each.host_of) for each in world] == [
        (rank, (0, 0, 1, 1, 2)) for rank in range(5)
    ] * 2
    assert list(tmp_path.iterdir()) == []
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208


def test_a_smaller_world_needs_no_rank_0(step):
    world = meet([step(3), step(1)], [3, 1])
    assert [
        (m.rank, m.local_rank, m.launcher_local_rank, m.launcher_local_size) for m in world
    ] == [
        (0, 0, 1, 2),
        (1, 0, 1, 2),
    ]


def test_the_ticket_is_private_and_that_of_a_killed_run_is_replaced(step, tmp_path):
    code = "from roundel.core.rendezvous import connect; connect(None, 0)"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | step(0)) as first:
        while not list(tmp_path.iterdir()):
            assert first.poll() is None
            time.sleep(0.05)
        time.sleep(0.2)
        first.kill()
    tickets = list(tmp_path.iterdir())
    assert [stat.S_IMODE(path.stat().st_mode) for path in tickets] == [0o600]
    assert [each.rank for each in meet([step(rank) for rank in (4, 3, 2, 1, 0)])] == [4, 3, 2, 1, 0]
    assert list(tmp_path.iterdir()) == []


def test_only_a_private_plain_file_is_believed_and_abandoned_ones_go(tmp_path):
    ticket, board = Ticket(("name", "127.0.0.1:1"), "secret"), Files([tmp_path], "key")
    board.post(ticket.encode())
    assert Ticket.decode(board.look()) == ticket
    (path,) = tmp_path.iterdir()
    path.chmod(0o644)
    assert not board.look()
    path.chmod(0o600)
    old = path.rename(path.with_name(path.name + "2"))
    path.symlink_to(old)
    assert not board.look()
    path.unlink()
    os.mkfifo(path, 0o600)
    assert not board.look()
    os.utime(old, (0, 0))
    board.clear()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("absent", "named"),
    [([0], "rank 0 (n1)"), ([3], "rank 3 (n2)"), ([1, 4], "ranks 1, 4 (n1, n3)")],
)
def test_ranks_that_never_come_are_named_with_their_hosts(step, absent, named):
    errors = meet([step(rank) for rank in range(5) if rank not in absent], timeout_s=1)
    for error in errors:
        assert f"init: {named} did not call init within 1 s" in str(error)


def test_hosts_that_share_no_folder_are_told_the_fix(step, tmp_path):
    folders = [tmp_path, tmp_path / "elsewhere"]
    environs = [step(rank, ROUNDEL_RENDEZVOUS_DIR=folders[rank > 1]) for rank in range(5)]
    for error in meet(environs, timeout_s=0.5):
        assert "set ROUNDEL_RENDEZVOUS_DIR to a folder that all hosts share" in str(error)


@pytest.mark.parametrize("late", [0, 3])
def test_a_long_wait_is_not_silent(step, monkeypatch, late):
    said = queue.SimpleQueue()
    monkeypatch.setattr(meeting, "log", lambda _, text: said.put(text))
    monkeypatch.setattr(meeting, "_REMINDER_S", 0)
    monkeypatch.setattr(meeting, "_WATCH_S", 0.02)
    members = [0, 3]
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(connect, members, 60, step(3 - late))
        assert f"init has waited 0 s for rank {late}" in said.get(timeout=60)
        connect(members, 60, step(late)).close()
        early.result().close()


def test_a_rank_that_cannot_reach_the_first_fails_all_before_the_time_out(
    step, tmp_path, monkeypatch
):
    def dial(endpoints, *rest):
        if threading.current_thread().name == "cut off":
            raise UnreachableError("no route")
        return handshake.dial(endpoints, *rest)

    def cut_off():
        threading.current_thread().name = "cut off"
        return connect([0, 3], 0, step(3))

    monkeypatch.setattr("roundel.core.rendezvous.client.dial", dial)
    for name in ("_COMPLAINT_S", "_GONE_S", "GRACE_S"):
        monkeypatch.setattr(meeting, name, 0)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(connect, [0, 3], 0, step(0)), pool.submit(cut_off)]
    for call in calls:
        assert "n2 can't reach rank 0 (n1) (no route). Hosts must" in str(call.exception())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "text",
    [
        "SLURM_PROCID={rank} SLURM_NTASKS=2 SLURM_STEP_ID=0 SLURM_JOB_ID={job}",
        "SLURM_PROCID={rank} SLURM_NTASKS=2 SLURM_STEPID=0 SLURM_JOB_ID={job} SLURM_NNODES=1",
        "PALS_RANKID={rank} PALS_WORLD_SIZE=2 PALS_APID={job}",
        "PALS_RANKID={rank} RANK={rank} WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT={job}",
        "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 MASTER_PORT={job}",
        "RANK={rank} WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT={job}",
    ],
)
def test_the_variables_that_users_know_are_enough_without_pytorch(text, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.chdir(tmp_path)
    text, job = f"{text} HOROVOD_GLOO_IFACE=lo", protocol.new_token()
    world = meet([variables(text.format(rank=rank, job=job)) for rank in range(2)])
    assert [(each.rank, each.local_size) for each in world] == [(0, 2), (1, 2)]


def test_containers_with_names_of_their_own_share_the_launchers_one_host(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: threading.current_thread().name)
    common = variables(f"PALS_APID={protocol.new_token()} PALS_LOCAL_SIZE=2 PMI_SIZE=2")
    world = meet([common | {"PALS_RANKID": rank} for rank in "01"])
    assert [each.host_of for each in world] == [(0, 0)] * 2


@pytest.mark.parametrize(
    ("environ", "warning"),
    [
        (BATCH, "Slurm's job has 8 tasks"),
        (variables("PALS_RANKID=0"), "Export ROUNDEL_SIZE"),
        (BATCH | variables("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1"), ""),
        ({}, ""),
    ],
)
def test_a_job_of_one_that_may_be_a_mistake_says_so(environ, warning, capsys):
    connect(None, 0, environ).close()
    said = capsys.readouterr().err
    assert warning in said if warning else not said


def test_a_folder_that_takes_no_file_fails_at_once(step, tmp_path):
    with pytest.raises(HorovodInternalError, match=r"can't write .*absent: No such file"):
        connect(None, 0, step(0, ROUNDEL_RENDEZVOUS_DIR=tmp_path / "absent"))


def test_another_version_fails_everyone_and_is_named(step):
    code = "import roundel.core.rendezvous as r, roundel; roundel.__version__ = '9.9'\n"
    command = [sys.executable, "-c", code + "r.connect(None, 60)"]
    with subprocess.Popen(command, env=os.environ | step(3), stderr=subprocess.PIPE) as odd:
        errors = [*meet([step(rank) for rank in (0, 1, 2, 4)]), odd.communicate()[1]]
    for error in errors:
        assert "rank 3 (n2) runs Roundel 9.9, but the job runs" in str(error)


def test_one_host_needs_no_shared_folder_and_no_network(monkeypatch):
    def no_network(*_):
        pytest.fail("It asked for this host's addresses.")

    monkeypatch.setattr("roundel.core.rendezvous.network.own_addresses", no_network)
    common = TORCH | {"TORCHELASTIC_RUN_ID": protocol.new_token()}
    world = meet([common | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"])
    assert [(m.launcher, m.rank, m.hosts) for m in world] == [
        ("torchrun", rank, (socket.gethostname(),)) for rank in range(2)
    ]
