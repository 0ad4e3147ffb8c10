"""The frames between the launcher and an agent."""

import asyncio
import random
import socket
import struct

from roundel.launch.link import MAX_FRAME_BYTES, Link


async def encoded(message, data):
    ours, theirs = socket.socketpair()
    link = await Link.over(ours)
    link.send(message, data)
    link.close()
    with theirs:
        return theirs.recv(1 << 16)


async def decoded(stream):
    reader = asyncio.StreamReader()
    reader.feed_data(stream)
    reader.feed_eof()
    link, frames = Link(reader, None), []
    while frame := await link.receive():
        frames.append(frame)
    return frames


def test_noise_between_frames_is_skipped():
    async def check(generator):
        frames = [({"rank": i}, generator.randbytes(generator.randrange(999))) for i in range(5)]
        stream = b""
        for frame in frames:
            stream += generator.randbytes(generator.choice([0, 9, 200_000])) + await encoded(*frame)
        assert await decoded(stream) == frames

    for seed in range(10):
        asyncio.run(check(random.Random(seed)))


def test_a_damaged_frame_ends_the_link_and_raises_nothing():
    async def check():
        whole = await encoded({"kind": "exit", "rank": 3}, b"data")
        mark = whole[: whole.index(b"{") - 8]
        for text in (b"[1]", b"\xff", b"[" * 100_000):
            assert await decoded(mark + struct.pack("!II", len(text), 0) + text + whole) == []
        too_large = struct.pack("!II", 2, MAX_FRAME_BYTES) + b"{}" + bytes(MAX_FRAME_BYTES)
        assert await decoded(mark + too_large) == []
        generator = random.Random(0)
        for _ in range(500):
            damaged = bytearray(whole)
            damaged[generator.randrange(len(whole))] = generator.randrange(256)
            frames = await decoded(whole + damaged)
            assert frames[0] == ({"kind": "exit", "rank": 3}, b"data")

    asyncio.run(check())
