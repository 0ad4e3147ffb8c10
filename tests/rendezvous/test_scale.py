"""The real server, with thousands of scripted ranks on loopback."""

import contextlib
import random
import time
from pathlib import Path

import pytest

import roundel
from roundel import _native
from roundel.core.rendezvous import MAX_RANKS, Server, protocol
from roundel.core.rendezvous.handshake import dial
from roundel.core.rendezvous.ranks import name_ranks, pack, unpack
from roundel.core.rendezvous.server import HELD_CONNECTIONS, OPEN_FILES

PER_HOST = 12


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def ask(server, rank, size, hosts):
    """Joins as a rank in cyclic order, and gives the connection."""
    channel, _ = dial(server.ticket.endpoints[1:], server.ticket.secret, time.monotonic() + 60)
    host = f"node{rank % hosts:04}"
    names = dict.fromkeys(["host", "machine", "node"], host)
    channel.write(
        {"kind": "join", "version": roundel.__version__, "rank": rank, "members": [0, 1, size]}
        | {"call": str(rank), "pid": rank, "cpus": f"{1 << rank // hosts:x}", "endpoints": ["e"]}
        | {"neighbours": PER_HOST, "overdue_s": 0.0, **names}
    )
    return channel


def answer(channel):
    with contextlib.closing(channel):
        return channel.receive(time.monotonic() + 60)


@pytest.mark.parametrize("hosts", [100, pytest.param(1024, marks=pytest.mark.slow)])
def test_a_large_world_forms_with_few_connections_and_small_messages(hosts):
    size = hosts * PER_HOST
    order = random.Random(0).sample(range(size), size)
    before = open_files()
    with Server(size, ["127.0.0.1"]) as server:
        held = {rank: ask(server, rank, size, hosts) for rank in order[:HELD_CONNECTIONS]}
        for rank in order[HELD_CONNECTIONS:-1]:
            assert "come_back_s" in answer(ask(server, rank, size, hosts))
        assert open_files() - before - len(held) <= OPEN_FILES
        answers = {r: answer(ask(server, r, size, hosts)) for r in order[: len(held) - 1 : -1]}
        answers |= {rank: answer(channel) for rank, channel in held.items()}
    for rank in range(hosts, size):
        assert answers[rank]["leader"]["rank"] == rank % hosts
        assert len(protocol.encode(answers[rank])) < 200
    for rank in range(1, hosts):
        assert answers[rank]["parent"]["rank"] == _native.tree_parent(rank)
        assert answers[rank]["cpus"] == PER_HOST
        assert len(protocol.encode(answers[rank])) < 400 + 12 * hosts
    assert unpack(answers[0]["layout"]["host_of"]) == tuple(rank % hosts for rank in range(size))


def test_any_list_survives_packing():
    generator = random.Random(0)
    for _ in range(500):
        numbers = tuple(generator.randrange(4) for _ in range(generator.randrange(20)))
        assert unpack(pack(numbers)) == numbers
    assert pack(range(0, 12288, 12)) == [0, 12, 1024]


def test_the_worst_order_of_the_largest_job_fits_a_message():
    shuffled = random.Random(0).sample(range(MAX_RANKS), MAX_RANKS)
    assert len(protocol.encode({"members": pack(shuffled)})) < protocol.MAX_MESSAGE_BYTES / 2


def test_a_long_list_of_ranks_is_cut_short():
    assert name_ranks(range(0, 10_000, 2)).endswith("28, 30, ...")
