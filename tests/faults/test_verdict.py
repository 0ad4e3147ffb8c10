"""A failed job ends with a summary that blames the right rank, and nothing buries it."""

import random
import re
from pathlib import Path
from signal import SIGKILL, SIGSEGV
from types import SimpleNamespace

import jobs
import pytest

from roundel._native import Cause
from roundel.core.rendezvous.server import Departure, Fault
from roundel.launch.tracebacks import MAX_HELD_BYTES, MAX_HELD_S, QUIET_S, Repeats, excerpt
from roundel.launch.verdict import investigate

MPI = {"hosts": [2, 2], "flags": ["--mpi"]}
ENDINGS = {
    "raises": ("{}['the cause']", "exited with status 1.", 1),
    "is killed": ("os.kill(os.getpid(), 9)", "was killed by SIGKILL.", 137),
    "crashes": ("faulthandler.enable(); ctypes.string_at(0)", "was killed by SIGSEGV.", 139),
    "exits": ("sys.exit(3)", "exited with status 3.", 3),
    "leaves": ("sys.exit(0)", "exited with status 0 while others still needed it.", 0),
    "vanishes": ("os._exit(0)", "exited with status 0 while others still needed it.", 0),
}


def cases(layout, name, *quick):
    return [
        pytest.param(layout, how, id=f"{name}-{how}", marks=[pytest.mark.slow] * (how not in quick))
        for how in ENDINGS
    ]


@pytest.mark.parametrize(
    ("layout", "how"),
    cases({}, "one host", "raises", "crashes", "leaves") + cases(MPI, "mpi", "exits"),
)
def test_the_rank_that_went_first_is_blamed_and_one_other_is_heard(layout, how, tmp_path):
    ending, words, code = ENDINGS[how]
    if how == "leaves" and layout:  # It waits in MPI_Finalize.
        words, code = "still needed it. It had not exited, and was stopped.", 143
    source = f"""
        import ctypes, faulthandler, os, sys, roundel.numpy as hvd
        hvd.init()
        print(open("/proc/self/maps").read(), flush=True)
        hvd.barrier()
        if hvd.rank() == 3:
            {ending}
        hvd.allreduce(1)
    """
    layout = {**layout, "flags": [*layout.get("flags", []), "--output-filename", tmp_path]}
    job = jobs.script(4, source, timeout=60, cwd=tmp_path, **layout)
    assert job.returncode == ((code or 1) if "hosts" in layout else 1)
    assert job.stderr.endswith(f"{words}\nProcess name: 3\nExit code: {code}\n"), job.stderr
    assert re.search(r"The job failed: rank 3 on \w+", job.stderr)
    assert not [each for each in re.findall(r"/dev/shm/\S+", job.stdout) if Path(each).exists()]
    kept = "".join(path.read_text() for path in tmp_path.glob("rank.*/stderr"))
    shown = job.stderr.count("HorovodInternalError")
    assert shown <= kept.count("HorovodInternalError")
    assert shown == 1 or not kept.count("HorovodInternalError"), job.stderr
    summary = job.stderr.partition("roundel run: Rank 3 ended with:\n")[2]
    assert ("    KeyError: 'the cause'\n" in summary) == (how == "raises")
    assert ("Segmentation fault" in summary) == (how == "crashes")


def findings(codes, named):
    """`codes` are in the order in which the ranks' connections closed."""
    server = SimpleNamespace(
        departures=lambda: [Departure(rank, abrupt=True) for rank in codes],
        faults=lambda: [Fault(Cause.DEATH, rank, "") for rank in named],
    )
    return investigate(server, codes)


@pytest.mark.parametrize(
    ("codes", "named", "blamed"),
    [
        ({1: -SIGSEGV, 3: -SIGKILL}, [3], 3),
        ({1: -SIGSEGV, 3: -SIGSEGV}, [3], 3),
        ({1: -SIGSEGV, 3: -SIGKILL}, [3, 1], 1),
        ({1: -SIGSEGV, 3: -SIGKILL}, [], 1),
        ({1: -SIGKILL, 3: -SIGSEGV}, [3], 1),
        ({1: -SIGSEGV, 3: 1}, [3], 1),
    ],
)
def test_a_crash_counts_as_an_effect_if_the_engines_name_only_a_killed_rank(codes, named, blamed):
    assert findings(codes, named).first == blamed


def test_a_crash_leaves_the_verdict_open_until_the_dead_rank_has_a_status():
    assert findings({1: -SIGSEGV}, named=[3]).is_open
    assert not findings({1: -SIGSEGV}, named=[1]).is_open


def test_of_two_ranks_that_different_signals_end_both_are_named():
    source = """
        import ctypes, os, roundel.numpy as hvd
        hvd.init()
        pids = hvd.allgather_object(os.getpid())
        if hvd.rank() == 0:
            os.kill(pids[1], 9)
            ctypes.string_at(0)
        hvd.barrier()
    """
    errors = jobs.script(2, source, timeout=60).stderr
    assert re.search(r"ank 0 on \S+ was killed by SIGSEGV", errors), errors
    assert re.search(r"ank 1 on \S+ was killed by SIGKILL", errors), errors


def test_a_rank_that_fails_after_the_others_have_finished_is_blamed_itself():
    source = """
        import roundel.numpy as hvd
        hvd.init()
        if hvd.rank() == 0:
            try:
                hvd.barrier()
            except hvd.HorovodInternalError:
                open("/no/such/folder/model", "w")
    """
    assert jobs.script(2, source).stderr.endswith("Process name: 0\nExit code: 1\n")


@pytest.mark.slow
def test_an_exit_that_the_script_catches_is_no_failure_under_mpi():
    source = """
        import sys, roundel.numpy as hvd
        hvd.init()
        try:
            sys.exit(3)
        except SystemExit:
            pass
    """
    jobs.succeeded(jobs.script(4, source, **MPI))


@pytest.mark.parametrize("then", ["pass", pytest.param("time.sleep(300)", marks=pytest.mark.slow)])
def test_a_deadlock_fails_the_job_although_the_script_swallows_the_error(then):
    source = f"""
        import time, roundel.numpy as hvd
        hvd.init()
        try:
            hvd.allreduce(1, name="[" * 100 + str(hvd.rank()))
        except hvd.HorovodInternalError:
            {then}
    """
    job = jobs.script(2, source, flags=["--stall-check-warning-time-seconds", "1"], timeout=60)
    assert job.returncode == 1
    assert "The job failed: the ranks are in a deadlock" in job.stderr


@pytest.mark.slow
def test_the_verdict_of_many_ranks_is_as_short():
    source = """
        import roundel.numpy as hvd
        hvd.init()
        hvd.barrier()
        assert hvd.rank() != 17, "the cause"
        hvd.barrier()
    """
    job = jobs.script(24, source)
    assert job.stderr.endswith("Process name: 17\nExit code: 1\n")
    assert job.stderr.count("\n") < 50, job.stderr


def traceback(place, error):
    return f'Traceback (most recent call last):\n  File "{place}", line 1\n{error}\n'.encode()


def shown_of(*texts):
    repeats = Repeats()
    return [repeats.take(r, text, 0) + repeats.take(r, b"", 0) for r, text in enumerate(texts)]


def test_of_a_thousand_follow_on_errors_one_is_shown():
    ended = "HorovodInternalError: Horovod has been shut down: rank 7 has died."
    texts = [traceback(f"place{rank % 9}.py", ended) for rank in range(1000)]
    assert shown_of(*texts) == [texts[0]] + [b""] * 999


def test_whatever_differs_is_shown():
    first = traceback("a.py", "KeyError: 1")
    others = [traceback("b.py", "KeyError: 1"), traceback("a.py", "KeyError: 2"), first + b"more\n"]
    assert shown_of(first, *others, b"before\n" + first) == [first, *others, b"before\n"]


def test_the_prefix_of_torch_distributed_makes_no_difference():
    lines = traceback("a.py", "KeyError: 1").splitlines(keepends=True)
    texts = [b"".join(b"[rank%d]: " % rank + line for line in lines) for rank in range(2)]
    assert shown_of(*texts) == [texts[0], b""]


def test_a_traceback_is_held_briefly_and_within_bounds():
    repeats, text = Repeats(), traceback("a.py", "KeyError: 1")
    assert (repeats.take(0, text, 0), repeats.due) == (b"", QUIET_S)
    assert repeats.release(QUIET_S) == [(0, text)]
    assert (repeats.take(1, text[:40], 0), repeats.due) == (b"", MAX_HELD_S)
    assert len(repeats.take(1, b" " * MAX_HELD_BYTES, 0)) > MAX_HELD_BYTES


def test_one_rank_loses_nothing_however_its_output_is_cut():
    generator = random.Random(0)
    pieces = [traceback("a.py", "KeyError: 1"), b"\xff\n", b"[rank0]: ", b"  indented\n", b"\r"]
    for _ in range(300):
        repeats, shown, now = Repeats(), b"", 0
        text = rest = b"".join(generator.choices(pieces, k=12))
        while rest:
            cut, now = generator.randint(1, 120), now + generator.choice([0, 0.2, 3])
            shown += repeats.take(0, rest[:cut], now)
            shown += b"".join(each for _, each in repeats.release(now))
            rest = rest[cut:]
        assert shown + repeats.take(0, b"", now) == text


def test_the_excerpt_is_short_and_ends_with_the_error():
    errors = "noise\nTraceback (most recent call last):\n" + "  frame\n" * 50 + "E: " + "x" * 9000
    lines = excerpt(errors, or_any_text=False)
    assert len(lines) == 12 and lines[-1] == "E: " + "x" * 397
    assert excerpt("noise\n", or_any_text=False) == []
