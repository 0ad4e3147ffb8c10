"""Forming, leaving and re-forming worlds."""

import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from roundel.cluster.topology import cap_by_quota
from roundel.core.errors import HorovodInternalError
from roundel.core.rendezvous import MAX_LOCAL_RANKS, MAX_RANKS, Server, roster
from roundel.core.rendezvous.ranks import name_ranks
from roundel.core.settings import SettingError


def file_of(membership):
    status = os.fstat(membership.segment_fd)
    return status.st_dev, status.st_ino


def start_python(code, variables):
    return subprocess.Popen(
        [sys.executable, "-c", f"from roundel.core.rendezvous import connect\n{code}"],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def test_members_learn_their_place_and_share_one_empty_file(ranks):
    world = ranks(3).join_all()
    for rank, each in enumerate(world):
        assert (each.rank, each.size, each.local_rank, each.local_size) == (rank, 3, rank, 3)
        assert (each.cross_rank, each.cross_size, each.is_homogeneous) == (0, 1, True)
        assert each.host == socket.gethostname()
        assert os.fstat(each.segment_fd).st_size == 0
        assert not os.get_inheritable(each.segment_fd)
    os.pwrite(world[0].segment_fd, b"shared", 0)
    assert os.pread(world[2].segment_fd, 10, 0) == b"shared"


def test_every_generation_has_a_new_segment_and_leaks_nothing(ranks):
    job = ranks(2)
    before = len(list(Path("/proc/self/fd").iterdir()))
    for _ in range(200):
        first, second = job.join_all()
        assert os.fstat(second.segment_fd).st_size == 0
        os.ftruncate(first.segment_fd, 8)
        for each in (first, second, first):
            each.close()
    job.server.departures()
    assert len(list(Path("/proc/self/fd").iterdir())) <= before


def test_a_rank_that_comes_back_early_waits_for_the_others(ranks):
    job = ranks(2)
    old = job.join_all()
    old[0].close()
    with pytest.raises(HorovodInternalError, match=r"rank 1 .* did not call init"):
        job.join(0, timeout_s=0.05).result()


def test_lists_order_the_ranks_and_make_separate_worlds(ranks):
    job = ranks(4)
    lists = {0: [2, 0], 1: [1, 3], 2: [2, 0], 3: [1, 3]}
    world = [call.result() for call in [job.join(rank, lists[rank]) for rank in range(4)]]
    assert [(each.rank, each.size) for each in world] == [(1, 2), (0, 2), (0, 2), (1, 2)]
    assert file_of(world[0]) == file_of(world[2]) != file_of(world[1]) == file_of(world[3])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([0, 2], "names rank 2, but the job has only ranks 0-1"),
        ([0, -1], "names rank -1"),
        ([0, 1, 1], "rank 1 more than once"),
        ([1], "leaves out the caller"),
        ([], "leaves out the caller"),
        ([0, 1.0], "list of ranks"),
        ("01", "list of ranks"),
        (7, "list of ranks"),
    ],
)
def test_a_bad_list_is_a_value_error(ranks, members, message):
    with pytest.raises(ValueError, match=message):
        ranks(2).join(0, members).result()


def test_lists_that_contradict_each_other_fail_both_ranks(ranks):
    job = ranks(2)
    for call in [job.join(0, [0, 1]), job.join(1, [1, 0])]:
        with pytest.raises(HorovodInternalError, match="must pass the same comm"):
            call.result()


def test_a_second_claim_of_a_rank_fails_and_leaves_the_first_alone(ranks):
    job = ranks(2)
    job.join_all()
    with pytest.raises(HorovodInternalError, match="another process is already rank 1"):
        job.join(1).result()
    assert job.server.departures() == []


def test_waiting_for_a_rank_that_exits_fails_before_and_after_the_exit(ranks):
    job = ranks(3)
    waiting = job.join(0)
    with pytest.raises(HorovodInternalError, match=r"2 .* did not call init"):
        job.join(1, timeout_s=0.1).result()
    job.server.rank_exited(2)
    for call in (waiting, job.join(1)):
        with pytest.raises(HorovodInternalError, match="rank 2 exited"):
            call.result()
    assert job.join(1, [1]).result().size == 1


def test_a_timeout_names_who_is_missing_and_init_works_afterwards(ranks):
    job = ranks(5)
    with pytest.raises(HorovodInternalError, match=r"ranks 0-2, 4 .* call init within 0.05 s"):
        job.join(3, timeout_s=0.05).result()
    calls = [job.join(rank, timeout_s=[0, 1e300][rank % 2]) for rank in range(5)]
    assert [call.result().rank for call in calls] == list(range(5))


def test_a_launcher_that_ends_fails_those_who_wait_and_those_who_come(ranks):
    job = ranks(2)
    waiting = job.join(0)
    job.server.close()
    for call in (waiting, job.join(1)):
        with pytest.raises(HorovodInternalError, match="can't reach its launcher"):
            call.result()


def test_departures_keep_their_order_however_late_the_server_looks(ranks):
    job = ranks(4)
    for order in ([2, 0, 3, 1], [3, 2, 1, 0], [0, 1, 2, 3]) * 10:
        world = job.join_all()
        assert job.server.departures() == []
        for rank in order:
            world[rank].close()
        assert [each.rank for each in job.server.departures()] == order


def test_another_version_is_refused(ranks):
    code = (
        "import roundel; roundel.__version__ = '9.9'\n"
        "try: connect(None, 0)\n"
        "except RuntimeError as error: print(error)"
    )
    output, _ = start_python(code, ranks(1).server.variables(0)).communicate()
    assert f"rank 0 ({socket.gethostname()}) runs Roundel 9.9, but the job runs" in output


def test_ctrl_c_interrupts_the_wait_and_frees_the_rank(ranks):
    job = ranks(2)
    code = f"""
import os, signal
signal.signal({signal.SIGALRM:d}, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    connect(None, 0)
except KeyboardInterrupt:
    print(connect([0], 0).size)
"""
    assert start_python(code, job.server.variables(0)).communicate()[0] == "1\n"


def test_a_forked_child_holds_nothing_and_cannot_leave_for_its_parent(ranks):
    job = ranks(1)
    code = """
import os
membership = connect(None, 0)
if os.fork() == 0:
    print(os.path.exists(f"/proc/self/fd/{membership.segment_fd}"), flush=True)
    membership.close()
    print("closed", flush=True)
input()
"""
    with start_python(code, job.server.variables(0)) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == ["False\n", "closed\n"]
        assert job.server.departures() == []
        parent.kill()
        parent.wait()
        assert [(each.rank, each.abrupt) for each in job.server.departures()] == [(0, True)]
        parent.stdin.write("\n")


def test_cores_are_the_union_of_the_members_affinities(ranks):
    cpus = sorted(os.sched_getaffinity(0))
    for chosen in ([cpus[0], cpus[0]], [cpus[0], cpus[-1]]):
        server = ranks(2).server
        code = "import os; os.sched_setaffinity(0, [{}]); print(connect(None, 60).cores)"
        both = [start_python(code.format(chosen[r]), server.variables(r)) for r in range(2)]
        assert [int(each.communicate()[0]) for each in both] == [cap_by_quota(len(set(chosen)))] * 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("RANK", "2"), ("RANK", "x"), ("SIZE", "999999"), ("RENDEZVOUS", "a:b"), ("SECRET_KEY", "")],
)
def test_damaged_variables_are_named(ranks, name, value):
    with pytest.raises(SettingError, match=f"ROUNDEL_{name}"):
        ranks(2).join(0, **{f"ROUNDEL_{name}": value}).result()


def test_without_memfd_the_segment_is_an_unlinked_file(ranks, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    first, second = ranks(2).join_all()
    assert file_of(first) == file_of(second)
    assert os.fstat(first.segment_fd).st_nlink == 0
    assert str(Path(f"/proc/self/fd/{first.segment_fd}").readlink()).startswith("/dev/shm/")


def test_ranks_are_named_in_spans():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([7, 0, 1, 2, 5, 8]) == "ranks 0-2, 5, 7-8"


def test_a_job_and_a_host_have_limits(ranks, monkeypatch):
    with pytest.raises(ValueError, match="131072"):
        Server(MAX_RANKS + 1)
    monkeypatch.setattr(roster, "MAX_LOCAL_RANKS", 2)
    with pytest.raises(HorovodInternalError, match=r"b has 3 ranks. A host runs at most 2"):
        ranks(4, hosts="abbb").join_all()


@pytest.mark.slow
def test_the_largest_world_forms(ranks):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    assert len({file_of(each) for each in ranks(MAX_LOCAL_RANKS).join_all()}) == 1
