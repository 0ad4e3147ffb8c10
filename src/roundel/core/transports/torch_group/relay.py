"""Passes notes among the members of a group that is forming, so that Gloo can trade addresses.

PyTorch's TCPStore would do, but it lets anyone in, asks the DNS about each connection, and can't
be interrupted. Here each rank has a relay, and a group uses that of its first member, so forming
it doesn't depend on a rank outside it.
"""

import asyncio
import contextlib
import hashlib
import hmac
import secrets
import socket
import struct
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

_SECRET_BYTES = 16
_TOPIC_BYTES = hashlib.sha256().digest_size
_GREETING_S = 60
_SIZES = struct.Struct("!HI")  # Of a note's key and of its value.
_MAX_VALUE_BYTES = 16 << 20


class Contact(NamedTuple):
    address: str
    port: int
    secret: str


def listen(address: str) -> socket.socket:
    """A socket on a free port of this address alone."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)


@dataclass
class _Topic:
    notes: list[bytes] = field(default_factory=list)
    readers: set[asyncio.StreamWriter] = field(default_factory=set)


class Relay:
    """Sends each note to all who have joined its topic, or join it later."""

    def __init__(self, address: str) -> None:
        listener = listen(address)
        self._secret = secrets.token_bytes(_SECRET_BYTES)
        self.contact = Contact(address, listener.getsockname()[1], self._secret.hex())
        self._topics: dict[bytes, _Topic] = {}
        self._visits: set[asyncio.Task[None]] = set()
        self._loop = asyncio.SelectorEventLoop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete,
            args=[self._serve(listener)],
            name="roundel-relay",
            daemon=True,
        )
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._loop.close()

    async def _serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._admit, sock=listener, backlog=socket.SOMAXCONN)
        await self._closing.wait()
        server.close()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others)

    def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        visit = asyncio.create_task(self._host(reader, writer))
        self._visits.add(visit)  # The loop holds its tasks only weakly.
        visit.add_done_callback(self._visits.discard)
        visit.add_done_callback(lambda _: writer.transport.abort())

    async def _host(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError, asyncio.TimeoutError):
            secret = await asyncio.wait_for(reader.readexactly(_SECRET_BYTES), _GREETING_S)
            if not hmac.compare_digest(secret, self._secret):
                return
            name = await reader.readexactly(_TOPIC_BYTES)
            topic = self._topics.setdefault(name, _Topic())
            topic.readers.add(writer)
            try:
                writer.write(b"".join(topic.notes))
                await _pass_on(reader, topic)
            finally:
                topic.readers.remove(writer)
                if not topic.readers:
                    del self._topics[name]


async def _pass_on(reader: asyncio.StreamReader, topic: _Topic) -> None:
    while True:
        sizes = await reader.readexactly(_SIZES.size)
        key_bytes, value_bytes = _SIZES.unpack(sizes)
        if value_bytes > _MAX_VALUE_BYTES:
            return
        topic.notes.append(sizes + await reader.readexactly(key_bytes + value_bytes))
        for each in topic.readers:
            each.write(topic.notes[-1])


class Notes:
    """One member's view of a topic. A relay forgets a topic when all have left it."""

    def __init__(self, relay: Contact, topic: str) -> None:
        self._socket = socket.create_connection((relay.address, relay.port), timeout=None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(bytes.fromhex(relay.secret) + hashlib.sha256(topic.encode()).digest())
        self._incoming = self._socket.makefile("rb")
        self._known: dict[str, bytes] = {}

    def write(self, key: str, value: bytes) -> None:
        name = key.encode()
        self._socket.sendall(_SIZES.pack(len(name), len(value)) + name + value)

    def read(self, key: str) -> bytes:
        """Waits until a member has written it."""
        while key not in self._known:
            key_bytes, value_bytes = _SIZES.unpack(self._receive(_SIZES.size))
            name = self._receive(key_bytes).decode()
            self._known[name] = self._receive(value_bytes)
        return self._known[key]

    def interrupt(self) -> None:
        """Makes a `read` on another thread fail."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._incoming.close()
        self._socket.close()
        self._known.clear()

    def _receive(self, count: int) -> bytes:
        data = self._incoming.read(count)
        if len(data) < count:
            raise ConnectionError("a rank left while its group was forming")
        return data
