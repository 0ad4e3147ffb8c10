"""Listeners that let in only those who know the secret, and that no other caller can hold up."""

import contextlib
import math
import os
import select
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterable

from roundel.core.rendezvous import handshake, network, protocol
from roundel.core.rendezvous.protocol import BROKEN, Channel, Message, field

SPARE_CONNECTIONS = 128  # The most callers at a time, apart from those that the owner keeps.
_CROWD = SPARE_CONNECTIONS // 4  # More strangers than this from one source are a flood.
_PATIENCE_S = 1.0  # Other strangers have this long before they must make room.
_PAUSE_S = 0.005
_EVENTS = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET


class Caller:
    def __init__(self, connection: socket.socket, source: object) -> None:
        self.channel = Channel(connection)
        self.is_local = connection.family == socket.AF_UNIX
        self.source = source
        self.since = time.monotonic()
        self.challenge = protocol.new_token()
        self.trusted = False
        self.dismissed = False


class Door:
    """Calls `on_message` for each message of a trusted caller, and `on_gone` if one hangs up.

    `on_message` may raise ProtocolError to be rid of the caller. No method but `wait` blocks.
    """

    def __init__(
        self,
        listeners: Iterable[socket.socket],
        secret: str,
        on_message: Callable[[Caller, Message], None],
        on_gone: Callable[[Caller], None] = lambda _: None,
    ) -> None:
        self._secret, self._on_message, self._on_gone = secret, on_message, on_gone
        self._listeners = {listener.fileno(): listener for listener in listeners}
        self._callers: dict[int, Caller] = {}
        self._passing: dict[Caller, None] = {}  # Those that aren't kept, oldest first.
        self._crowded = False
        self._epoll = select.epoll()
        for fd in self._listeners:
            self._epoll.register(fd, select.EPOLLIN)

    def wait(self, deadline: float = math.inf) -> None:
        """Until `step` has something to do. It changes nothing, so it needs no lock."""
        if self._crowded:
            time.sleep(_PAUSE_S)
        protocol.wait({self._epoll.fileno(): False}, deadline)

    def wake(self) -> None:
        """Ends all waits, now and later, and lets nobody else in."""
        for listener in self._listeners.values():
            listener.shutdown(socket.SHUT_RDWR)

    def step(self) -> None:
        self._crowded = False
        # Edge-triggered events come in the order in which they happened, however late we look.
        events = self._epoll.poll(0, len(self._callers) + len(self._listeners) + 1)
        for fd, _ in events:
            if fd in self._callers:
                self._serve(self._callers[fd])
        for fd, _ in events:
            if fd in self._listeners:
                self._accept(self._listeners[fd])

    def tell(self, caller: Caller, message: Message, fd: int | None = None) -> None:
        try:
            caller.channel.write(message, fd)
        except OSError:
            # Both ends now see the end of the connection, so neither waits for the other.
            with contextlib.suppress(OSError):
                caller.channel.socket.shutdown(socket.SHUT_RDWR)

    def keep(self, caller: Caller) -> None:
        """Takes the caller out of the count. The owner bounds how many it keeps."""
        self._passing.pop(caller, None)

    def dismiss(self, caller: Caller, message: Message, fd: int | None = None) -> None:
        """The last word. The caller is to hang up: if we did, a reset might overtake the word."""
        self.tell(caller, message, fd)
        caller.dismissed = True
        self._passing[caller] = None

    def release(self, caller: Caller) -> socket.socket:
        """Gives the connection away, with nothing read beyond the last message."""
        del self._callers[caller.channel.socket.fileno()]
        self._passing.pop(caller, None)
        self._epoll.unregister(caller.channel.socket)
        caller.dismissed = True
        return caller.channel.socket

    def is_sending(self) -> bool:
        return any(caller.channel.unsent for caller in self._callers.values())

    def close(self) -> None:
        for caller in self._callers.values():
            caller.channel.close()
        for listener in self._listeners.values():
            listener.close()
        self._epoll.close()

    def _accept(self, listener: socket.socket) -> None:
        if len(self._passing) >= SPARE_CONNECTIONS and not self._evict():
            self._crowded = True
            return
        try:
            connection, address = listener.accept()
        except OSError:  # Out of descriptors, most likely. The caller stays in the backlog.
            self._crowded = not self._evict()
            return
        caller = Caller(connection, address[0] if isinstance(address, tuple) else _who(connection))
        self._callers[connection.fileno()] = caller
        self._passing[caller] = None
        self.tell(caller, {"challenge": caller.challenge})
        self._epoll.register(connection, _EVENTS)

    def _evict(self) -> bool:
        """Hangs up on a stranger, unless all of them might be ranks that are slow to answer."""
        strangers = [each for each in self._passing if not each.trusted]
        if not strangers:
            return False
        counts = Counter(each.source for each in strangers)
        victim = max(strangers, key=lambda each: counts[each.source])
        if counts[victim.source] <= _CROWD:
            victim = strangers[0]
            if time.monotonic() < victim.since + _PATIENCE_S:
                return False
        self.release(victim).close()
        return True

    def _serve(self, caller: Caller) -> None:
        connection = caller.channel.socket
        fd = connection.fileno()
        try:
            caller.channel.flush()
            while self._callers.get(fd) is caller:
                message = caller.channel.read()
                if not caller.trusted:
                    self._check(caller, message)
                elif not caller.dismissed:
                    self._on_message(caller, message)
        except BlockingIOError:
            pass
        except BROKEN:
            was_expected = caller.dismissed or not caller.trusted
            self.release(caller).close()
            if not was_expected:
                self._on_gone(caller)

    def _check(self, caller: Caller, message: Message) -> None:
        endpoint = network.endpoint_of(caller.channel.socket)
        challenges = caller.challenge, field(message, "challenge", str)
        expected = handshake.proof(self._secret, "caller", endpoint, challenges)
        if handshake.proves(message, expected):
            caller.trusted, caller.channel.limit = True, protocol.MAX_MESSAGE_BYTES
            mine = handshake.proof(self._secret, "listener", endpoint, challenges)
            self.tell(caller, {"proof": mine})
        else:
            self.tell(caller, {"error": "wrong secret"})
            self.release(caller).close()


def _who(connection: socket.socket) -> object:
    """A process of this user, or another user with all of its processes."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return uid, pid if uid == os.geteuid() else None
