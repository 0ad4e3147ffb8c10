"""A frozen rank fails the job. A busy one doesn't, nor does a job that was suspended."""

import jobs
import pytest

QUICK = {"ROUNDEL_HEARTBEAT_TIMEOUT": "1.5"}
TWO_HOSTS = {"hosts": [2, 2], "flags": ["--mpi"]}


@pytest.mark.parametrize(
    ("frozen", "layout"),
    [(0, {}), (2, TWO_HOSTS), (3, TWO_HOSTS)],
    ids=["one host", "a leader", "behind a leader"],
)
def test_every_other_rank_gets_an_error_that_names_a_frozen_one(frozen, layout, tmp_path):
    source = f"""
        import os, pathlib, signal, time, roundel.numpy as hvd
        rank = (hvd.init(), hvd.rank())[1]
        hvd.allreduce(1)
        if rank == {frozen}:
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            hvd.allreduce(1)
        except hvd.HorovodInternalError as error:
            pathlib.Path(f"error.{{rank}}").write_text(str(error))
            while len(list(pathlib.Path().glob("error.*"))) < 3:
                time.sleep(0.05)
            raise
    """
    job = jobs.script(4, source, env=QUICK, cwd=tmp_path, timeout=60, **layout)
    assert job.returncode != 0
    assert job.stderr.endswith(f"Process name: {frozen}\nExit code: 137\n"), job.stderr
    errors = [path.read_text() for path in tmp_path.glob("error.*")]
    assert len(errors) == 3
    assert all(f"rank {frozen} (" in error for error in errors), errors
    # A leader may be killed on the word of one host, before the other has missed its beats.
    assert sum("is frozen" in error for error in errors) >= (1 if frozen == 2 else 3), errors


@pytest.mark.parametrize(
    "layout", [pytest.param({}, marks=pytest.mark.slow), TWO_HOSTS], ids=["one host", "two hosts"]
)
def test_a_busy_rank_and_a_suspended_job_go_on(layout):
    source = """
        import ctypes, os, signal, subprocess, roundel.numpy as hvd
        hvd.init()
        pids = " ".join(map(str, hvd.allgather([os.getpid()])))
        if hvd.rank() == 2:
            ctypes.PyDLL(None).usleep(2_500_000)  # With the GIL held.
        hvd.barrier()
        if hvd.rank() == 0:
            suspension = f"kill -STOP {pids}; sleep 2.5; kill -CONT {pids}; sleep 0.5"
            subprocess.run(suspension, shell=True, check=True)
        assert hvd.allreduce(1, op=hvd.Sum) == 4
    """
    jobs.succeeded(jobs.script(4, source, env=QUICK, timeout=60, **layout))
