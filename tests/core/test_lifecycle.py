"""Starting, stopping, dying, forking and interrupting, with real processes."""

import subprocess
import sys
import textwrap

import jobs
import pytest

PRELUDE = """
    import os, signal, sys, threading, time
    import numpy as np, pytest, roundel.numpy as hvd
"""


def run(size, source, **options):
    return jobs.script(size, textwrap.dedent(PRELUDE) + textwrap.dedent(source), **options)


def test_a_script_without_a_launcher_is_a_job_of_one_and_loads_no_framework():
    source = """
        import sys, roundel.numpy as hvd
        hvd.init()
        print(hvd.rank(), hvd.size(), hvd.local_size(), hvd.cross_size(), hvd.allreduce(4.0))
        print({"torch", "tensorflow", "keras", "jax"} & set(sys.modules))
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(source)], timeout=60)
    assert output == b"0 1 1 1 4.0\nset()\n"


def test_init_and_shutdown_repeat_without_leaking():
    source = """
        with pytest.raises(ValueError, match="Horovod has not been initialized"):
            hvd.rank()
        with pytest.raises(hvd.HorovodInternalError, match="Horovod has not been initialized"):
            hvd.allreduce(1)
        def holdings():
            maps = open("/proc/self/maps").read().count("memfd:")
            return maps, len(os.listdir("/proc/self/fd"))
        for turn in range(30):
            hvd.init(process_sets=[ends := hvd.ProcessSet([0, 2])])
            hvd.init()
            assert (hvd.rank(), ends.process_set_id) == (int(os.environ["HOROVOD_RANK"]), 1)
            assert hvd.allreduce(turn, op=hvd.Sum) == 3 * turn
            hvd.shutdown()
            hvd.shutdown()
            assert not hvd.is_initialized() and ends.process_set_id is None
            first = holdings() if turn == 0 else first
            assert holdings() == first
    """
    jobs.succeeded(run(3, source))


def test_a_corrected_init_works_after_bad_process_sets():
    source = """
        rank = int(os.environ["HOROVOD_RANK"])
        for sets, text in [
            ([[0], [0]], "exists already"),
            ([[0, 1]], "exists already"),
            ([[rank]], r"Rank 0 passed \\[\\[0\\]\\]; rank 1 passed \\[\\[1\\]\\]"),
            ([[0]] * rank, "the process sets differ"),
            ([[5]], "from 0 to 1"),
        ]:
            with pytest.raises(ValueError, match=text):
                hvd.init(process_sets=[hvd.ProcessSet(ranks) for ranks in sets])
            assert not hvd.is_initialized()
        for arguments in [{"comm": "world"}, {"process_sets": [[0]]}, {"process_sets": "static"}]:
            with pytest.raises(ValueError):
                hvd.init(**arguments)
        hvd.init(process_sets="dynamic")
        assert hvd.global_process_set.ranks == [0, 1]
    """
    jobs.succeeded(run(2, source))


def test_comm_makes_separate_worlds():
    source = """
        rank = int(os.environ["HOROVOD_RANK"])
        members = [1] if rank == 1 else [2, 0]
        hvd.init(members)
        assert hvd.allgather_object(rank) == members
    """
    jobs.succeeded(run(3, source))


@pytest.mark.parametrize(
    "ending, text",
    [
        ("sys.exit(0)", "has left the job"),
        ("os._exit(0)", "has died"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "has died"),
    ],
)
def test_survivors_are_told_which_rank_is_gone(ending, text):
    source = f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hvd.init()
        if hvd.rank() == 1:
            time.sleep(0.2)
            {ending}
        for _ in range(2):
            with pytest.raises(hvd.HorovodInternalError, match="shut down: rank 1 .* {text}"):
                hvd.allreduce(np.ones(100_000))
        print("told")
    """
    assert run(3, source).stdout.count("told") == 2


def test_a_death_in_the_middle_of_a_transfer_ends_the_wait():
    source = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hvd.init()
        array = np.zeros(1 << 23)
        if hvd.rank() == 1:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(hvd.HorovodInternalError, match="rank 1 .* has died"):
            while True:
                hvd.allreduce_(array)
        print("told")
    """
    assert run(3, source).stdout.count("told") == 2


def test_ctrl_c_interrupts_a_wait_and_the_operation_goes_on():
    source = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        hvd.init()
        array = np.ones(200_000)
        if hvd.rank() == 0:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                hvd.allreduce_(array, op=hvd.Sum, name="late")
        hvd.barrier()
        if hvd.rank() == 1:
            hvd.allreduce_(array, op=hvd.Sum, name="late")
        hvd.barrier()
        assert (array == 2).all()
    """
    jobs.succeeded(run(2, source))


def test_a_signal_handler_may_use_an_operation_during_a_wait():
    source = """
        hvd.init()
        if hvd.rank() == 0:
            signal.signal(signal.SIGALRM, lambda *_: hvd.allreduce(1, name="inner"))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            hvd.allreduce(1, name="inner")
        assert hvd.allreduce(1, op=hvd.Sum, name="outer") == 2
    """
    jobs.succeeded(run(2, source))


def test_a_forked_child_gets_an_error_and_leaves_the_job_alone():
    source = """
        hvd.init()
        rank = hvd.rank()
        handle = hvd.allreduce_async(1, name=f"only {rank}")
        if (child := os.fork()) == 0:
            assert hvd.rank() == rank
            with pytest.raises(hvd.HorovodInternalError, match="was forked"):
                hvd.allreduce(1)
            with pytest.raises(hvd.HorovodInternalError, match="was forked"):
                hvd.synchronize(handle)
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert hvd.allreduce(1, op=hvd.Sum) == 2
    """
    jobs.succeeded(run(2, source))


def test_exit_is_clean_with_pending_work_and_a_waiting_daemon_thread():
    source = """
        hvd.init()
        def wait_in_vain(name):
            while True:
                try:
                    hvd.allreduce(1, name=name)
                except hvd.HorovodInternalError:
                    pass
        threading.Thread(target=wait_in_vain, args=(f"a{hvd.rank()}",), daemon=True).start()
        handle = hvd.allreduce_async(np.ones(100_000), name=f"b{hvd.rank()}")
        hvd.barrier()
    """
    assert jobs.succeeded(run(2, source)).stderr == ""


def test_a_bad_setting_is_named_by_init():
    source = """
        os.environ["HOROVOD_CYCLE_TIME"] = "fast"
        with pytest.raises(ValueError, match="HOROVOD_CYCLE_TIME must be a number.* not 'fast'"):
            hvd.init()
        os.environ["ROUNDEL_CYCLE_TIME"] = "200"
        hvd.init()
        start = time.monotonic()
        hvd.allreduce(1)
        assert time.monotonic() - start >= 0.2
    """
    jobs.succeeded(run(1, source))
