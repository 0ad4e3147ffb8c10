"""Passes notes among the members of a group that is forming, such as their addresses.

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
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

_SECRET_BYTES = 16
_TOPIC_BYTES = hashlib.sha256().digest_size
_GREETING_S = 60
_READ, _WRITE, _HAS = range(3)
_REQUEST = struct.Struct("!BHI")  # One of those, and the sizes of the key and the value.
_REPLY = struct.Struct("!I")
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
    notes: dict[bytes, bytes] = field(default_factory=dict)
    written: dict[bytes, asyncio.Event] = field(default_factory=lambda: defaultdict(asyncio.Event))
    members: int = 0


class Relay:
    """Keeps the notes of each topic until all who have joined it have left."""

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
            topic.members += 1
            try:
                await _answer(reader, writer, topic)
            finally:
                topic.members -= 1
                if not topic.members:
                    del self._topics[name]


async def _answer(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, topic: _Topic
) -> None:
    while True:
        verb, key_bytes, value_bytes = _REQUEST.unpack(await reader.readexactly(_REQUEST.size))
        if value_bytes > _MAX_VALUE_BYTES:
            return
        key = await reader.readexactly(key_bytes)
        if verb == _WRITE:
            topic.notes[key] = await reader.readexactly(value_bytes)
            topic.written[key].set()
        elif verb == _HAS:
            writer.write(bytes([key in topic.notes]))
        else:
            await topic.written[key].wait()
            writer.write(_REPLY.pack(len(topic.notes[key])) + topic.notes[key])


class Notes:
    """One member's view of a topic. The time-out is for reaching the relay's host; 0 is none."""

    def __init__(self, relay: Contact, topic: str, timeout_s: float) -> None:
        try:
            self._socket = socket.create_connection((relay.address, relay.port), timeout_s or None)
        except OSError as error:
            raise ConnectionError(
                f"can't reach port {relay.port} of {relay.address} to form a group: {error}"
            ) from None
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(bytes.fromhex(relay.secret) + hashlib.sha256(topic.encode()).digest())
        self._incoming = self._socket.makefile("rb")
        self._known: dict[str, bytes] = {}

    def write(self, key: str, value: bytes) -> None:
        self._request(_WRITE, key.encode(), value)

    def read(self, key: str) -> bytes:
        """Waits until a member has written it."""
        if key not in self._known:
            self._request(_READ, key.encode(), b"")
            self._known[key] = self._receive(*_REPLY.unpack(self._receive(_REPLY.size)))
        return self._known[key]

    def has(self, key: str) -> bool:
        self._request(_HAS, key.encode(), b"")
        return any(self._receive(1))

    def interrupt(self) -> None:
        """Makes a `read` on another thread fail."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._incoming.close()
        self._socket.close()

    def _request(self, verb: int, key: bytes, value: bytes) -> None:
        self._socket.sendall(_REQUEST.pack(verb, len(key), len(value)) + key + value)

    def _receive(self, count: int) -> bytes:
        data = self._incoming.read(count)
        if len(data) < count:
            raise ConnectionError("a rank left while its group was forming")
        return data
