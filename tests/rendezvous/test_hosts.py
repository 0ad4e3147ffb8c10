"""Worlds that span hosts, here pretend ones."""

import contextlib
import os
import socket
import time
from pathlib import Path

import pytest

from roundel import _native
from roundel.core.errors import HorovodInternalError
from roundel.core.rendezvous import connect, network, own_addresses, server, wiring
from roundel.core.settings import SettingError


@pytest.fixture(params=[128, 1], ids=["held", "come back"])
def room(request, monkeypatch):
    """How many connections from other hosts the server holds."""
    monkeypatch.setattr(server, "HELD_CONNECTIONS", request.param)


def as_socket(fd):
    connection = socket.socket(fileno=os.dup(fd))
    connection.settimeout(60)
    return connection


def listening_sockets():
    """The local addresses, as the kernel prints them, at which this process listens for TCP."""
    links = {os.path.realpath(each).rpartition("/")[2] for each in Path("/proc/self/fd").iterdir()}
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [
        line.split() for each in tables if each.exists() for line in each.read_text().split("\n")
    ]
    return {row[1] for row in rows if row and row[3] == "0A" and f"socket:[{row[9]}]" in links}


@pytest.mark.parametrize(
    ("hosts", "places"),
    [
        ("aabb", [(0, 2, 0, 2), (1, 2, 0, 2), (0, 2, 1, 2), (1, 2, 1, 2)]),
        ("baba", [(0, 2, 0, 2), (0, 2, 1, 2), (1, 2, 0, 2), (1, 2, 1, 2)]),
        ("cbbab", [(0, 1, 0, 3), (0, 3, 1, 3), (1, 3, 0, 1), (0, 1, 2, 3), (2, 3, 0, 1)]),
        ("abbcc", [(0, 1, 0, 3), (0, 2, 1, 3), (1, 2, 0, 2), (0, 2, 2, 3), (1, 2, 1, 2)]),
    ],
)
@pytest.mark.parametrize("remote", [False, True])
def test_ranks_learn_their_places_and_each_host_has_a_segment(ranks, hosts, places, remote):
    world = ranks(len(hosts), hosts=hosts, remote=remote).join_all()
    assert [(m.local_rank, m.local_size, m.cross_rank, m.cross_size) for m in world] == places
    for each in world:
        assert each.hosts == tuple(dict.fromkeys(hosts))
        assert "".join(each.hosts[host] for host in each.host_of) == hosts
        assert (each.host, each.address) == (hosts[each.rank], "127.0.0.1")
        assert each.is_homogeneous == (len(hosts) == 4)
    segments = {(each.host, os.fstat(each.segment_fd).st_ino) for each in world}
    assert len(segments) == len({inode for _, inode in segments}) == len(set(hosts))


def test_leaders_are_joined_in_the_tree_and_no_listener_is_left(ranks, room):
    hosts = [f"n{index % 20}" for index in range(24)]
    job = ranks(24, hosts=hosts, remote=True)
    before = listening_sockets()
    world = job.join_all()
    assert listening_sockets() == before
    assert world[0].parent_fd is None
    for host, leader in enumerate(world[:20]):
        for child, fd in zip(_native.tree_children(host, 20), leader.child_fds, strict=True):
            with as_socket(fd) as down, as_socket(world[child].parent_fd) as up:
                up.sendall(b"up")
                down.sendall(b"down")
                assert (down.recv(100), up.recv(100)) == (b"up", b"down")
                for end in (up, down):
                    assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    assert [(each.parent_fd, each.child_fds) for each in world[20:]] == [(None, ())] * 4


def test_two_machines_with_one_name_are_two_hosts(ranks, monkeypatch):
    machines = iter("ab")
    monkeypatch.setattr(network, "machine", lambda: next(machines))
    first, _ = ranks(2, remote=True).join_all()
    assert (first.hosts, first.host_of) == ((socket.gethostname(),) * 2, (0, 1))


def test_a_job_on_one_host_listens_for_no_tcp(ranks):
    before = listening_sockets()
    job = ranks(2)
    waiting = job.join(0)
    while not job.server._roster.claims:
        time.sleep(0.01)
    assert listening_sockets() == before
    assert job.join(1).result().size == waiting.result().size == 2


def test_smaller_worlds_and_new_generations_leak_nothing(ranks, room):
    job = ranks(4, hosts="aabb", remote=True)
    before = len(list(Path("/proc/self/fd").iterdir()))
    lists = [[3, 0], [1, 2], [1, 2], [3, 0]]
    for _ in range(3):
        world = [call.result() for call in [job.join(rank, lists[rank]) for rank in range(4)]]
        assert [(each.rank, each.hosts) for each in world[:2]] == [(1, ("b", "a")), (0, ("a", "b"))]
        assert (world[0].launcher_ranks, world[0].launcher_size) == ((3, 0), 4)
        for each in world:
            each.close()
    deadline = time.monotonic() + 30
    while len(list(Path("/proc/self/fd").iterdir())) > before:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_departures_of_other_hosts_keep_their_order(ranks, room):
    job = ranks(4, hosts="aabb", remote=True)
    for order in ([2, 0, 3, 1], [3, 2, 1, 0]):
        world = job.join_all()
        assert job.server.departures() == []
        for rank in order:
            world[rank].close()
        assert [(each.rank, each.abrupt) for each in job.server.departures()] == [
            (rank, False) for rank in order
        ]


def test_a_rank_that_dies_on_another_host_comes_first(ranks, room):
    job = ranks(3, hosts="abc", remote=True)
    for victim in (0, 2):
        world = job.join_all()
        world[victim]._link.close(quietly=True)
        world[1].close()
        job.server.rank_exited(victim)
        departures = [(each.rank, each.abrupt) for each in job.server.departures()]
        assert departures == [(victim, True), (1, False)]
        world[2 - victim].close()
        job.join(victim, [victim]).result().close()


def test_all_name_the_same_missing_rank_and_its_host(ranks, room):
    job = ranks(4, hosts="aabc", remote=True)
    calls = [job.join(rank, timeout_s=seconds) for rank, seconds in [(0, 0.7), (1, 0.9), (3, 0.5)]]
    for call in calls:
        with pytest.raises(HorovodInternalError, match=r"init: rank 2 \(b\) did not call init"):
            call.result()


def test_an_exit_fails_those_who_wait_on_other_hosts(ranks, room):
    job = ranks(3, hosts="abc", remote=True)
    calls = [job.join(0), job.join(1)]
    while len(job.server._roster.claims) < 2:
        time.sleep(0.01)
    job.server.rank_exited(2)
    for call in calls:
        with pytest.raises(HorovodInternalError, match=r"rank 2 \(c\) exited"):
            call.result()


def test_endpoints_that_lead_nowhere_or_elsewhere_are_passed_over(ranks):
    job, other = ranks(1, remote=True), ranks(1, remote=True)
    (silent,), (closed,) = network.listen_on(["127.0.0.1"]), network.listen_on(["127.0.0.1"])
    with silent:
        with closed:
            endpoints = ["no-such-socket", *map(network.endpoint_of, (silent, closed))]
        endpoints += [other.server.ticket.endpoints[1], job.server.ticket.endpoints[1]]
        assert job.join(0, ROUNDEL_RENDEZVOUS=",".join(endpoints)).result().size == 1


def test_a_leader_that_cannot_be_reached_is_named(ranks, monkeypatch):
    endpoints = wiring.Wiring.endpoints
    (closed,) = network.listen_on(["127.0.0.1"])
    nowhere = network.endpoint_of(closed)
    monkeypatch.setattr(wiring.Wiring, "endpoints", lambda *given: [endpoints(*given)[0], nowhere])
    monkeypatch.setattr("roundel.core.rendezvous.client.GRACE_S", 0.3)
    job = ranks(3, hosts="abb")
    with closed:
        closed.shutdown(socket.SHUT_RDWR)
        calls = [job.join(rank, timeout_s=1) for rank in range(3)]
        texts = [str(call.exception()) for call in calls]
    assert "rank 1 (b) did not connect to a at 127.0.0.1" in texts[0]
    assert f"b can't reach rank 0 on a ({nowhere}: Connection refused)" in texts[1]
    assert "rank 1 (b), which connects this host to the others, has failed" in texts[2]


def test_ipv6_serves_too():
    with server.Server(1, ["::1"]) as only_ipv6:
        variables = only_ipv6.variables(0) | {"ROUNDEL_RENDEZVOUS": only_ipv6.ticket.endpoints[1]}
        with contextlib.closing(connect(None, 60, variables)) as membership:
            assert membership.launcher == "roundel"


def test_the_named_interface_is_the_only_one():
    assert own_addresses({"HOROVOD_GLOO_IFACE": "absent0, lo"})[0] == "127.0.0.1"
    assert all(map(network.is_loopback, own_addresses({"HOROVOD_GLOO_IFACE": "lo"})))
    with pytest.raises(SettingError, match=r"HOROVOD_GLOO_IFACE must be one of .*lo.*'absent0'"):
        own_addresses({"HOROVOD_GLOO_IFACE": "absent0"})
