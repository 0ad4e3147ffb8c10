"""Whatever a stray client sends to the test's own server, the job's ranks still meet."""

import contextlib
import json
import random
import threading

import pytest

import roundel
from roundel.core.errors import HorovodInternalError
from roundel.core.rendezvous import connect, protocol
from roundel.core.rendezvous.server import SPARE_CONNECTIONS

JOIN = {"kind": "join", "version": roundel.__version__, "rank": 0, "members": [0, 1], "cpus": [0]}
ODD_VALUES = [None, True, -1, 2**70, 1e400, "", "\ud800", "é", [], [[]], [None], {}, {"a": 1}]


def dial(server, trusted=False):
    variables = server.variables(0)
    connection = protocol.new_socket()
    connection.connect(protocol.abstract_address(variables["ROUNDEL_RENDEZVOUS"]))
    connection.settimeout(60)
    challenge = protocol.receive(connection)["challenge"]
    if trusted:
        answer = protocol.proof(variables["ROUNDEL_SECRET_KEY"], "rank", challenge)
        protocol.send(connection, {"proof": answer, "challenge": "x"})
        protocol.receive(connection)
    return connection


def test_a_wrong_secret_is_refused(ranks):
    with pytest.raises(HorovodInternalError, match="refused ROUNDEL_SECRET_KEY"):
        ranks(1).join(0, ROUNDEL_SECRET_KEY="wrong").result()


def test_a_join_without_the_secret_gets_no_segment(ranks):
    fds = []
    with dial(ranks(1).server) as connection:
        protocol.send(connection, JOIN | {"members": [0]})
        assert "error" in protocol.receive(connection, fds)
    assert fds == []


def test_a_rank_does_not_trust_a_server_without_the_secret():
    name = f"roundel-test-{protocol.new_token()}"

    def echo_the_proof():
        with listener.accept()[0] as connection:
            protocol.send(connection, {"challenge": "x"})
            protocol.send(connection, protocol.receive(connection))

    with protocol.new_socket() as listener:
        listener.bind(protocol.abstract_address(name))
        listener.listen()
        threading.Thread(target=echo_the_proof).start()
        environ = {"RENDEZVOUS": name, "SECRET_KEY": "s", "RANK": "0", "SIZE": "1"}
        with pytest.raises(HorovodInternalError, match="doesn't know the job's secret"):
            connect(None, 60, {f"ROUNDEL_{key}": value for key, value in environ.items()})


def test_silent_connections_are_dropped_and_keep_no_rank_out(ranks):
    job = ranks(2)
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(dial(job.server)) for _ in range(2 * SPARE_CONNECTIONS)]
        assert silent[0].recv(1) == b""
        assert len(job.join_all()) == 2


@pytest.mark.parametrize("trusted", [False, True])
def test_malformed_messages_end_only_their_own_connection(ranks, trusted):
    job = ranks(2)
    generator = random.Random(0)
    packets = [b"", b"[]", b"\xff", b"[" * 50_000, b" " * 100_000, b'{"rank":' + b"9" * 9000 + b"}"]
    for base in (JOIN, {"proof": "0", "challenge": "x"}, {"kind": "timeout", "seconds": 1.0}):
        packets += [json.dumps(base | {k: value}).encode() for k in base for value in ODD_VALUES]
    for _ in range(200):
        packet = bytearray(json.dumps(JOIN).encode())
        packet[generator.randrange(len(packet))] = generator.randrange(256)
        packets.append(bytes(packet))
    for packet in packets:
        with dial(job.server, trusted) as connection:
            connection.send(packet)
    assert len(job.join_all()) == 2


@pytest.mark.parametrize(
    "data",
    [b'{"a":"' + b"x" * 70_000 + b'"}', b'{"a":' * 20 + b"1" + b"}" * 20],
    ids=["size", "nesting"],
)
def test_size_and_nesting_are_limited(data):
    with pytest.raises(protocol.ProtocolError, match="too large"):
        protocol.decode(data)
