"""Who gets the blame, and that nothing outlives a job."""

import os
import select
import signal

import pytest

# The ranks stand in for an engine with a FIFO: `wait_for_news` returns once `tell` was called.
WORLD = """
from roundel.core.rendezvous import connect
fifo = os.open("fifo", os.O_RDWR)
tell = lambda: os.write(fifo, b"." * 8)
wait_for_news = lambda: os.read(fifo, 1)
membership = connect(None, 60)
"""

# Prints its own id and those of a child and of a daemon, which has a new session and no parent.
FAMILY = """
import subprocess
child = subprocess.Popen(["sleep", "300"])
daemon = subprocess.check_output("sleep 300 >/dev/null & echo $!", shell=True, start_new_session=1)
print("", os.getpid(), child.pid, int(daemon), os.getppid())
"""


@pytest.fixture(autouse=True)
def fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")


class Family:
    """The processes that FAMILY prints, and the keeper."""

    def __init__(self, process, ranks):
        lines = [process.stdout.readline().split()[1:] for _ in range(ranks)]
        self.keeper = int(lines[0][-1])
        self.daemons = [int(line[2]) for line in lines]
        self._fds = {int(pid): os.pidfd_open(int(pid)) for line in lines for pid in line}

    def alive(self, after_s=0):
        return [pid for pid, fd in self._fds.items() if not select.select([fd], [], [], after_s)[0]]


def test_a_failure_ends_the_job_and_is_reported(launcher):
    result = launcher.run("-np", "3", python="sys.exit(7) if rank == 1 else time.sleep(300)")
    assert result.returncode == 1
    assert result.stderr.endswith("exited with status 7.\nProcess name: 1\nExit code: 7\n")


def test_the_first_to_leave_is_blamed_and_heard_though_others_exit_sooner(launcher):
    code = """
if rank == 2:
    membership.close()
    tell()
    time.sleep(0.7)
    raise KeyError("the cause")
wait_for_news()
membership.close() if rank else os._exit(4)
sys.exit(3)
"""
    result = launcher.run("-np", "3", python=WORLD + code)
    assert "[2]<stderr>:KeyError: 'the cause'\n" in result.stderr
    assert result.stderr.endswith("Process name: 2\nExit code: 1\n")


def test_a_killed_rank_is_blamed_even_if_another_left_before_its_connection_closed(launcher):
    code = """
if rank == 0:
    membership.close()
    tell()
    time.sleep(300)
wait_for_news()
os.kill(os.getpid(), signal.SIGKILL)
"""
    result = launcher.run("-np", "2", python=WORLD + code)
    assert result.stderr.endswith("was killed by SIGKILL.\nProcess name: 1\nExit code: 137\n")


def test_a_rank_that_left_a_failed_world_is_not_blamed_though_it_left_first(launcher):
    code = """
if rank == 0:
    membership.close(follows=True)
    tell()
    sys.exit(3)
wait_for_news()
time.sleep(0.3)
os._exit(7)
"""
    result = launcher.run("-np", "2", python=WORLD + code)
    assert result.stderr.endswith("status 7.\nProcess name: 1\nExit code: 7\n")


@pytest.mark.parametrize("then", ["pass", pytest.param("time.sleep(300)", marks=pytest.mark.slow)])
def test_a_rank_that_left_early_without_an_error_is_named(launcher, then):
    code = f"""
if rank == 0:
    wait_for_news()
    sys.exit(3)
membership.close()
tell()
{then}
"""
    result = launcher.run("-np", "2", python=WORLD + code)
    assert "Rank 1 had left the job before that" in result.stderr
    assert result.stderr.endswith("Process name: 0\nExit code: 3\n")


def test_a_rank_that_never_calls_init_fails_those_who_wait(launcher):
    result = launcher.run("-np", "2", python="if rank: sys.exit(0)" + WORLD)
    assert result.returncode == 1
    assert "HorovodInternalError: init: rank 1 exited" in result.stderr


@pytest.mark.parametrize("code", [0, 5])
def test_nothing_is_left_when_the_ranks_end(launcher, tmp_path, code):
    last = f"wait_for_news(); sys.exit({code} * (rank == 0))"
    process = launcher.start("-np", "2", python=WORLD + FAMILY + last)
    family = Family(process, 2)
    (tmp_path / "fifo").write_text("..")
    assert process.wait(60) == min(code, 1)
    assert family.alive() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_launchers_group_lets_ranks_save_and_leaves_nothing(
    launcher, tmp_path, number
):
    passed_on = signal.SIGTERM if number == signal.SIGKILL else number
    save = f"signal.signal({passed_on:d}, lambda *_: (os.mkdir(f'saved{{rank}}'), os._exit(0)))"
    code = save + FAMILY + "time.sleep(300)"
    process = launcher.start("-np", "2", python=code, start_new_session=True)
    family = Family(process, 2)
    os.killpg(process.pid, number)
    if number == signal.SIGKILL:
        assert family.alive(after_s=30) == []
    else:
        assert process.wait(60) == 128 + number
        assert family.alive() == []
        assert process.stderr.read().decode().endswith(f"ended by {number.name}.\n")
    assert sorted(each.name for each in tmp_path.glob("saved*")) == ["saved0", "saved1"]


def test_what_ignores_sigterm_is_killed(launcher):
    code = "signal.signal(signal.SIGTERM, signal.SIG_IGN)" + FAMILY + "time.sleep(300)"
    process = launcher.start("-np", "1", "--grace-time", "0.5", python=code)
    family = Family(process, 1)
    process.terminate()
    assert process.wait(20) == 128 + signal.SIGTERM
    assert family.alive() == []
    assert b"The grace time ran out for rank 0" in process.stderr.read()


def test_a_second_ctrl_c_cuts_the_grace_time_short(launcher):
    code = """
        signal.signal(signal.SIGINT, lambda *_: (print("saving"), time.sleep(20), print("saved")))
        print("ready")
        while True:
            time.sleep(0.05)
    """
    process = launcher.start("-np", "1", python=code)
    for expected in (b"ready\n", b"saving\n"):
        assert process.stdout.readline().endswith(expected)
        process.send_signal(signal.SIGINT)
    assert process.stdout.read() == b""
    assert process.wait(60) == 128 + signal.SIGINT


def test_the_job_ends_when_the_keeper_is_killed(launcher):
    process = launcher.start("-np", "1", python=FAMILY + "time.sleep(300)")
    family = Family(process, 1)
    os.kill(family.keeper, signal.SIGKILL)
    assert process.wait(60) == 1
    os.kill(family.daemons[0], signal.SIGKILL)  # Only the keeper knew of it.
    assert family.alive(after_s=30) == []


def test_a_job_ends_although_the_launcher_inherited_blocked_signals(launcher):
    def block():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])

    assert launcher.run("-np", "2", "sleep", "0.1", preexec_fn=block).returncode == 0


@pytest.mark.slow
def test_the_largest_job_runs(launcher):
    result = launcher.run("-np", "1024", "sh", "-c", "echo $HOROVOD_RANK")
    assert sorted(result.stdout.splitlines()) == sorted(f"[{r}]<stdout>:{r}" for r in range(1024))
