"""Cut links, frozen ranks, suspensions and Slurm's own signals, on the lab's hosts."""

import os
import signal
import sys
import time

import pytest
from lab import finish
from saving import SAVES, hear, saved

pytestmark = pytest.mark.cluster

ALLOCATE = ["salloc", "--quiet", "--nodelist=n1,n2", "--ntasks-per-node=1"]
TIMEOUT_S = 4
# Swallows every error, so that only the launcher and its agents can end it.
TRAINS = """
import os, time, roundel.numpy as hvd
hvd.init()
print("ready")
try:
    while not hvd.allreduce(int(os.path.exists("enough")), op=hvd.Sum):
        time.sleep(0.05)
except hvd.HorovodInternalError:
    time.sleep(300)
"""


def ways(*quick):
    names = ["ssh", "mpich", "openmpi", "srun"]
    return [way if way in quick else pytest.param(way, marks=pytest.mark.slow) for way in names]


@pytest.fixture
def start(lab, tmp_path):
    def start(way, source):
        before = ALLOCATE if way == "srun" else []
        flags = ["--mpi"] if before else ["-H", "n1:1,n2:1", "--gloo" if way == "ssh" else "--mpi"]
        flags += ["--heartbeat-timeout", TIMEOUT_S]
        command = [*before, sys.executable, "-m", "roundel", "run", *flags, sys.executable]
        variables = lab.mpi("openmpi" if way == "openmpi" else "mpich")
        process = lab.popen([*command, "-c", source], env=variables, cwd=tmp_path)
        hear(process, "ready")
        return process

    yield start
    assert lab.processes(patience_s=60) == []
    for host in ("head", "n1", "n2"):
        assert "roundel" not in lab.run(["ls", "/dev/shm"], on=host).stdout


def pids(lab, phrase, host=None):
    found = [each for each in lab.processes(0) if phrase in each.command]
    return [each.pid for each in found if host in (None, each.host)]


def launcher_of(lab):
    start = f"{sys.executable} -m roundel"
    return next(each.pid for each in lab.processes(0) if each.command.startswith(start))


@pytest.mark.parametrize("way", ways("ssh"))
def test_a_host_that_is_cut_off_is_named_and_ends_its_own_ranks(lab, start, way):
    process = start(way, TRAINS if way != "ssh" else "import time; print('ready'); time.sleep(300)")
    time.sleep(1)  # For the first heartbeats.
    with lab.cut("n2"):
        job = finish(process, 60)
        deadline = time.monotonic() + 30
        while pids(lab, "ready") and time.monotonic() < deadline:
            time.sleep(0.2)
        assert pids(lab, "ready") == []
    assert job.returncode != 0
    assert "The job failed: lost contact with rank 1 on n2" in job.stderr, job.stderr


@pytest.mark.parametrize("way", ways())
def test_a_frozen_rank_is_killed_and_named_although_the_others_swallow_the_error(lab, start, way):
    process = start(way, TRAINS)
    (rank,) = pids(lab, "ready", "n2")
    os.kill(rank, signal.SIGSTOP)
    job = finish(process, 60)
    assert job.returncode == (1 if way == "ssh" else 137)
    assert "The job failed: rank 1 on n2 stopped answering" in job.stderr
    assert job.stderr.endswith("Process name: 1\nExit code: 137\n")


@pytest.mark.parametrize("who", ["all", pytest.param("the launcher", marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", ways("mpich"))
def test_a_suspended_job_goes_on(lab, start, tmp_path, way, who):
    process = start(way, TRAINS)
    time.sleep(1)
    suspended = pids(lab, sys.executable) if who == "all" else [launcher_of(lab)]
    suspended = [pid for pid in suspended if pid not in pids(lab, "salloc")]
    for number, pause_s in ((signal.SIGSTOP, TIMEOUT_S + 2), (signal.SIGCONT, 1)):
        for pid in suspended:
            os.kill(pid, number)
        time.sleep(pause_s)
    (tmp_path / "enough").touch()
    job = finish(process, 60)
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize("way", ways("mpich"))
def test_signals_reach_ranks_on_other_hosts_once(lab, start, way):
    process = start(way, SAVES)
    for number in (signal.SIGUSR1, signal.SIGINT):
        os.kill(launcher_of(lab), number)
        hear(process, "saving 2")
    job = finish(process, 60)
    assert saved(job) == ["[10, 2] 2 None"] * 2
    assert job.returncode == 130


def test_signals_that_slurm_sends_to_the_step_arrive_once(lab, start):
    process = start("srun", SAVES)
    (step,) = lab.run(["squeue", "--steps", "--noheader", "--format=%i"]).stdout.split()
    for name in ("USR1", "TERM"):
        assert lab.run(["scancel", f"--signal={name}", step]).returncode == 0
        hear(process, "saving 2")
    job = finish(process, 60)
    assert [each.partition(" 2 ")[0] for each in saved(job)] == ["[10, 15]"] * 2
    assert job.returncode == 143, job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--full", "--signal=TERM"]], ids=["cancelled", "signalled"])
def test_ranks_save_when_slurm_ends_the_batch_job(lab, tmp_path, flags):
    (tmp_path / "train.py").write_text(SAVES)
    (output := tmp_path / "output").touch()
    script = f"exec {sys.executable} -m roundel run --mpi {sys.executable} train.py"
    command = ["sbatch", "--parsable", *ALLOCATE[2:], "--output", output, "--wrap", script]
    job = lab.run(command, env=lab.mpi("mpich"), cwd=tmp_path).stdout.strip()
    deadline = time.monotonic() + 60
    while output.read_text().count("ready") < 2:
        assert time.monotonic() < deadline, output.read_text()
        time.sleep(0.1)
    lab.run(["scancel", *flags, job])
    assert lab.processes(patience_s=30) == []
    assert output.read_text().count("saved [15] 2") == 2, output.read_text()


@pytest.mark.parametrize("way", ways())
def test_a_launcher_that_is_killed_in_training_leaves_nothing(lab, start, way):
    process = start(way, TRAINS)
    os.kill(launcher_of(lab), signal.SIGKILL)
    finish(process, 60)
    assert lab.processes(patience_s=30) == []
