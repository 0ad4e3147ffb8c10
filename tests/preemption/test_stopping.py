"""On a signal, all ranks stop at one commit and write it. No scheduler runs here."""

import os
import re
import signal
import sys
from pathlib import Path

import jobs
import pytest
from pausing import await_pause, await_text, finished, wait_until

slow = pytest.mark.slow
TERM, USR1 = signal.SIGTERM, signal.SIGUSR1
PREEMPTED = "printf 'JobId=7\\n JobState=RUNNING Requeue=1 PreemptTime=2026-01-31T12:00:00\\n'"


def stopped(folder, advice="Run the same command to go on."):
    return f"The job has stopped on a signal, and its last commit is in {folder}/saved. {advice}\n"


def said(log):
    return "".join(line for line in log.splitlines(True) if "paused" not in line)


def resumes_at(start, folder, step):
    (folder / "go").touch()
    status, log = start().finish()
    assert status == 0, log
    return finished(step) in log


@pytest.mark.parametrize(
    ("whom", "number", "flags"),
    [
        ("launcher", TERM, []),
        pytest.param("rank 1", USR1, [], marks=slow),
        pytest.param("launcher", USR1, [], marks=slow),
        pytest.param("rank 1", TERM, ["--mpi"], marks=slow),
        pytest.param("launcher", TERM, ["--mpi"], marks=slow),
        pytest.param("launcher", TERM, ["--min-np", 1], marks=slow),
        pytest.param("launcher", USR1, ["--min-np", 1], marks=slow),
        pytest.param("rank 1", TERM, ["--min-np", 1], marks=slow),
    ],
)
def test_a_job_saves_says_so_in_a_line_and_resumes(start, tmp_path, whom, number, flags):
    job = start("-np", 2, *flags)
    pids = await_pause(job.log, 2)
    os.kill(job.process.pid if whom == "launcher" else pids[1], number)
    status, log = job.finish()
    assert (status, said(log)) == (75, "roundel run: " + stopped(tmp_path))
    assert resumes_at(start, tmp_path, 10)


OWN_HANDLER_AND_MANY_SIGNALS = """
import atexit, signal
signal.signal(signal.SIGTERM, lambda *_: print("mine"))
atexit.register(signal.raise_signal, signal.SIGTERM)
"""


def test_with_no_launcher_and_a_handler_of_the_script(start, tmp_path):
    hook = "if state.step in (3, 4): signal.raise_signal(signal.SIGTERM)"
    status, log = start(BEFORE=OWN_HANDLER_AND_MANY_SIGNALS, HOOK=hook).finish()
    assert (status, log) == (75, "mine\nroundel: " + stopped(tmp_path))
    assert resumes_at(start, tmp_path, 4)


FORKS = """
if state.step == 2:
    import multiprocessing, signal
    fork = multiprocessing.get_context("fork")
    ready = fork.Event()
    worker = fork.Process(target=lambda ready=ready: (ready.set(), time.sleep(100)))
    worker.start()
    ready.wait()
    for pid, number in [(worker.pid, 10), (os.getpid(), 15), (worker.pid, 15)]:
        os.kill(pid, number)
    worker.join()
    raise RuntimeError(f"worker ended with {worker.exitcode}")
"""


def test_a_loader_that_dies_of_the_signal_ends_the_job_at_the_last_commit(start, tmp_path):
    status, log = start("-np", 2, HOOK=FORKS).finish()
    assert status == 75, log
    assert "can't reach another commit after the signal. RuntimeError: worker ended with -15" in log
    assert log.endswith(stopped(tmp_path))
    assert "Traceback" not in log
    assert resumes_at(start, tmp_path, 2)


@slow
def test_a_signal_during_the_resume_is_heeded_at_the_first_commit(start, tmp_path):
    before = "import signal; state.sync = lambda: signal.raise_signal(signal.SIGUSR1)"
    assert start(BEFORE=before).finish() == (75, "roundel: " + stopped(tmp_path))
    assert resumes_at(start, tmp_path, 1)


def test_handlers_are_given_back_and_an_ignored_signal_stays_so(start, tmp_path):
    before = """if True:
        import signal
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        main(state)
        signal.raise_signal(signal.SIGTERM)
    """
    (tmp_path / "go").touch()
    job = start(BEFORE=before, HOOK="signal.raise_signal(signal.SIGUSR1)")
    assert job.finish() == (-TERM, finished(0) + "\n")


@slow
def test_off_the_main_thread_it_warns_and_trains(start, tmp_path):
    before = (
        "import threading; main = lambda s, f=main: threading.Thread(None, f, args=[s]).start()"
    )
    (tmp_path / "go").touch()
    status, log = start(BEFORE=before).finish()
    assert status == 0
    assert "not on the main thread" in log
    assert finished(0) in log


def test_a_job_preempted_before_elastic_run_is_requeued(start, stand_in, tmp_path):
    slurm = {"SLURM_JOB_ID": "7", "PATH": stand_in("scontrol", PREEMPTED)}
    job = start("-np", 1, BEFORE="print('paused'); time.sleep(100)", **slurm)
    await_text(job.log, "paused")
    job.process.terminate()
    status, log = job.finish()
    assert status == 75
    assert said(log) == (
        "roundel run: The job was preempted, and may have lost its last commits. "
        "It goes back in the queue.\n"
    )
    assert (tmp_path / "calls").read_text().endswith("scontrol requeue 7\n")


@slow
def test_the_last_commit_is_written_when_the_next_is_too_far_away(start, stand_in, tmp_path):
    slurm = {"SLURM_JOB_ID": "7", "PATH": stand_in("scontrol", PREEMPTED)}
    hook = "if state.step == 5: print('paused'); time.sleep(100)"
    job = start("-np", 2, "--grace-time", 8, HOOK=hook, **slurm)
    await_text(job.log, "paused", 2)
    job.process.terminate()
    status, log = job.finish()
    assert status == 75
    assert "The grace time ran out for ranks 0-1" in log
    assert (tmp_path / "calls").read_text().endswith("scontrol requeue 7\n")
    assert resumes_at(start, tmp_path, 5)


@slow
@pytest.mark.parametrize("flags", [[], ["-np", 1]], ids=["alone", "launched"])
def test_without_scontrol_the_job_lives_until_slurm_ends_it(start, tmp_path, flags):
    job = start(*flags, SLURM_JOB_ID="7", PATH=str(tmp_path))
    await_pause(job.log, 1)
    job.process.terminate()
    await_text(job.log, "It waits up to 600 s")
    wait_until(lambda: job.process.terminate() or job.process.poll(), job.log.read_text)
    assert job.process.returncode == -TERM
    assert resumes_at(start, tmp_path, 10)


@slow
def test_a_commit_that_cannot_be_written_is_a_failure(start, tmp_path):
    hook = """if state.step == 3:
        import resource, signal
        state._session.checkpoints.write_now()
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        signal.raise_signal(signal.SIGUSR1)
    """
    status, log = start("-np", 2, HOOK=hook).finish()
    assert status == 1
    assert "Can't write a checkpoint" in log
    assert "last commit is in" not in log


@slow
def test_the_status_alone_does_not_make_a_stop(start):
    before = "raise SystemExit(75)"
    status, log = start("-np", 2, BEFORE=before, ROUNDEL_CHECKPOINT_DIR="").finish()
    assert status == 1
    assert "exited with status 75" in log


CALLER = """
import horovod, runpy, sys
try:
    horovod.run(lambda script: runpy.run_path(script) and None, [sys.argv[-1]], num_proc=2)
except RuntimeError as error:
    print(error)
"""


@slow
@pytest.mark.parametrize("whom", ["ranks", "caller"])
def test_horovod_run_saves_and_leaves_the_queue_alone(start, stand_in, tmp_path, whom):
    slurm = {"SLURM_JOB_ID": "7", "PATH": stand_in("scontrol", PREEMPTED)}
    job = start(launcher=[sys.executable, "-c", CALLER], **slurm)
    pids = await_pause(job.log, 2).values()
    for pid in pids if whom == "ranks" else [job.process.pid]:
        os.kill(pid, TERM)
    status, log = job.finish()
    if whom == "ranks":
        assert status == 0, log
        assert log.endswith("SIGTERM. Its last commit is on the disk.\n")
    else:
        assert status == -TERM
        wait_until(lambda: not any(Path(f"/proc/{pid}/cwd").exists() for pid in pids), str)
    assert not (tmp_path / "calls").exists()
    assert resumes_at(start, tmp_path, 10)


@slow
def test_pbs_reruns_a_job_that_is_warned(start, stand_in, tmp_path):
    job = start("-np", 2, PBS_JOBID="12.server", PATH=stand_in("qrerun", ""))
    await_pause(job.log, 2)
    job.process.send_signal(USR1)
    status, log = job.finish()
    assert status == 75
    assert log.endswith(stopped(tmp_path, "It asks PBS to run it again."))
    assert (tmp_path / "calls").read_text() == "qrerun 12.server\n"


def test_a_rank_0_that_hangs_after_the_others_have_stopped_is_named(tmp_path):
    source = """
        import os, sys, time
        sys.exit(os.EX_TEMPFAIL) if os.environ["HOROVOD_RANK"] == "1" else time.sleep(600)
    """
    job = jobs.script(2, source, flags=["--checkpoint-dir", tmp_path, "--grace-time", 0.5])
    assert job.returncode not in (0, os.EX_TEMPFAIL)
    assert re.search(r"rank 0 on \S+ had not exited 0.5 s after another rank stopped", job.stderr)
