"""Whatever a stray client sends to the test's own listeners, the job's ranks still meet."""

import contextlib
import json
import random
import socket
import threading
import time

import pytest

import roundel
from roundel.core.errors import HorovodInternalError
from roundel.core.rendezvous import handshake, network, protocol
from roundel.core.rendezvous.door import SPARE_CONNECTIONS
from roundel.core.rendezvous.handshake import UnreachableError, dial
from roundel.core.rendezvous.protocol import Channel

JOIN = {
    "kind": "join",
    "version": roundel.__version__,
    "rank": 0,
    "host": "h",
    "call": "c",
    "members": [0, 1, 2],
    "machine": "m",
    "pid": 1,
    "cpus": "1",
    "endpoints": ["e"],
    "node": "h",
    "neighbours": 0,
    "overdue_s": 0.0,
}
ODD_VALUES = [None, True, -1, 2**70, 1e400, "", "\ud800", "é", [], [[]], [None], {}, {"a": 1}]
ODD_VALUES += [[0, 1, 2**60], [0, 0, 2], [0, 1], [0, 1, -2], [5, 1, 2]]
BOTH_KINDS = pytest.mark.parametrize("kind", [0, 1], ids=["unix", "tcp"])


def soon():
    return time.monotonic() + 60


def knock(endpoint):
    family, address = network.parse(endpoint)
    connection = socket.socket(family)
    connection.settimeout(60)
    if code := connection.connect_ex(address):
        connection.close()
        raise OSError(code, "can't connect")
    return connection


def framed(data):
    return len(data).to_bytes(4, "big") + data


def await_end(connection):
    """Gives all that the other end said before it hung up."""
    connection.settimeout(60)
    said = b""
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(4096):
            said += data
    return said


def garbage(seed):
    generator = random.Random(seed)
    yield from (b"", b"\xff" * 4, b"\0\0", b"GET / HTTP/1.1\r\n\r\n", b"\x80\x04N.")
    for data in (b"", b"[]", b"\xff", b"[" * 500, b" " * 100_000, b'{"a":' + b"9" * 9000 + b"}"):
        yield framed(data)
    for base in (JOIN, {"proof": "0", "challenge": "x"}, {"kind": "leave", "rank": 0, "call": ""}):
        yield from (protocol.encode(base | {key: value}) for key in base for value in ODD_VALUES)
    for _ in range(150):
        data = bytearray(protocol.encode(JOIN))
        data[generator.randrange(len(data))] = generator.randrange(256)
        yield bytes(data[: generator.choice([len(data), generator.randrange(len(data))])])


def leader_endpoints(job):
    """Of rank 0, once it waits for the others."""
    while 0 not in job.server._roster.claims:
        time.sleep(0.005)
    return job.server._roster.claims[0].endpoints


@pytest.mark.parametrize("remote", [False, True])
def test_a_wrong_secret_is_refused(ranks, remote):
    with pytest.raises(HorovodInternalError, match="refused ROUNDEL_SECRET_KEY"):
        ranks(1, remote=remote).join(0, ROUNDEL_SECRET_KEY="wrong").result()


@BOTH_KINDS
def test_a_join_without_the_secret_learns_nothing_and_takes_no_place(ranks, kind):
    job = ranks(1, remote=True)
    with knock(job.server.ticket.endpoints[kind]) as connection:
        connection.sendall(protocol.encode(JOIN | {"members": [0, 0, 1], "challenge": "x"}))
        assert await_end(connection).endswith(b'{"error":"wrong secret"}')
    assert job.server.departures() == []


@BOTH_KINDS
def test_a_huge_length_is_refused_before_its_body_comes(ranks, kind):
    ticket = ranks(1, remote=True).server.ticket
    with knock(ticket.endpoints[kind]) as stranger:
        stranger.sendall((protocol.MAX_HANDSHAKE_BYTES + 1).to_bytes(4, "big"))
        assert b"proof" not in await_end(stranger)
    with dial([ticket.endpoints[kind]], ticket.secret, soon())[0].socket as trusted:
        trusted.sendall((protocol.MAX_MESSAGE_BYTES + 1).to_bytes(4, "big"))
        assert await_end(trusted) == b""


@contextlib.contextmanager
def impostor(behave):
    """The endpoint of a listener that treats its first caller so."""
    (listener,) = network.listen_on([network.LOOPBACK])
    listener.settimeout(60)

    def serve():
        with listener.accept()[0] as connection:
            behave(Channel(connection))

    thread = threading.Thread(target=serve)
    thread.start()
    with listener:
        yield network.endpoint_of(listener)
        thread.join()


def test_an_echo_of_the_callers_proof_proves_nothing():
    def echo(caller):
        caller.write({"challenge": "x"})
        caller.write(caller.receive(soon()))

    with impostor(echo) as endpoint, pytest.raises(UnreachableError, match="doesn't know the job"):
        dial([endpoint], "secret", soon())


def test_a_proof_cannot_be_relayed_and_does_not_hold_the_secret(ranks):
    ticket = ranks(1, remote=True).server.ticket
    overheard = []

    def relay(caller):
        with knock(ticket.endpoints[1]) as connection:
            server = Channel(connection)
            for source, target in [(server, caller), (caller, server), (server, caller)]:
                overheard.append(source.receive(soon()))
                target.write(overheard[-1])

    with impostor(relay) as endpoint, pytest.raises(UnreachableError, match="refused"):
        dial([endpoint], ticket.secret, soon())
    assert ticket.secret not in json.dumps(overheard)


def test_a_proof_is_good_for_one_connection(ranks):
    ticket = ranks(1, remote=True).server.ticket
    with knock(ticket.endpoints[1]) as one, knock(ticket.endpoints[1]) as other:
        first, second = Channel(one), Channel(other)
        challenges = first.receive(soon())["challenge"], "mine"
        second.receive(soon())
        proof = handshake.proof(ticket.secret, "caller", ticket.endpoints[1], challenges)
        for channel in (first, second):
            channel.write({"proof": proof, "challenge": "mine"})
        assert [list(each.receive(soon())) for each in (first, second)] == [["proof"], ["error"]]


@BOTH_KINDS
@pytest.mark.parametrize("owner", ["server", "leader"])
def test_silent_and_dripping_crowds_keep_no_rank_out(ranks, owner, kind):
    job = ranks(3, hosts="aab", remote=kind == 1)
    first = job.join(0)
    endpoints = leader_endpoints(job) if owner == "leader" else job.server.ticket.endpoints
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(knock(endpoints[kind])) for _ in range(2 * SPARE_CONNECTIONS)]
        for dripper in crowd[-10:]:
            dripper.sendall(framed(b" " * 100)[:10])
        assert [call.result().rank for call in (first, job.join(1), job.join(2))] == [0, 1, 2]
        assert b"proof" not in await_end(crowd[0])


@BOTH_KINDS
def test_a_flood_that_goes_on_keeps_no_rank_out(ranks, kind):
    job = ranks(2, hosts="ab", remote=kind == 1)
    is_over, crowd = threading.Event(), []

    def flood():
        while not is_over.is_set():
            with contextlib.suppress(OSError):  # The backlog is full, or the server has closed.
                crowd.append(knock(job.server.ticket.endpoints[kind]))
            if len(crowd) > 2 * SPARE_CONNECTIONS:
                with crowd.pop(0) as oldest:
                    await_end(oldest)

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        while len(crowd) < SPARE_CONNECTIONS:
            time.sleep(0.005)
        assert len(job.join_all()) == 2
    finally:
        is_over.set()
        job.server.close()
        thread.join()
        for connection in crowd:
            connection.close()


@BOTH_KINDS
def test_garbage_at_a_leaders_doors_is_ignored(ranks, kind):
    job = ranks(3, hosts="aab")
    first = job.join(0)
    endpoint = leader_endpoints(job)[kind]
    with contextlib.ExitStack() as stack:
        for data in [*list(garbage(kind))[::3], protocol.encode({"rank": 1 + kind})]:
            stack.enter_context(knock(endpoint)).send(data[:1000])
        world = [call.result() for call in (first, job.join(1), job.join(2))]
    fds = world[0].child_fds[0], world[2].parent_fd
    down, up = (socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) for fd in fds)
    with down, up:
        assert down.getpeername() == up.getsockname()


@BOTH_KINDS
@pytest.mark.parametrize("trusted", [False, True])
def test_malformed_messages_end_only_their_own_connection(ranks, trusted, kind):
    job = ranks(2, remote=True)
    ticket = job.server.ticket
    endpoint = ticket.endpoints[kind]
    for data in garbage(kind):
        connection = (
            dial([endpoint], ticket.secret, soon())[0].socket if trusted else knock(endpoint)
        )
        with connection:
            connection.settimeout(60)
            with contextlib.suppress(OSError):
                connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
            await_end(connection)
    # What said that it was rank 0 of another version is forgotten once rank 0 is back.
    for rank in range(2):
        job.join(rank, [rank]).result().close()
    assert len(job.join_all()) == 2


def test_messages_survive_being_cut_anywhere_and_nothing_is_read_ahead():
    generator = random.Random(0)
    messages = [{"text": "é" * generator.randrange(60)} for _ in range(100)]
    stream = b"".join(map(protocol.encode, messages)) + b"rest"
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel, received = Channel(ours), []
        while stream:
            cut = generator.randrange(1, 200)
            theirs.sendall(stream[:cut])
            stream = stream[cut:]
            with contextlib.suppress(BlockingIOError):
                while len(received) < len(messages):
                    received.append(channel.read())
        assert (received, ours.recv(100)) == (messages, b"rest")


def test_nesting_is_limited():
    with pytest.raises(protocol.ProtocolError, match="too deeply"):
        protocol.decode(b'{"a":' * 100 + b"1" + b"}" * 100)
