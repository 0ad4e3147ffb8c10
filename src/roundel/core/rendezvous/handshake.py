"""How both ends of a connection prove the secret without sending it, and the caller's part.

listener: {"challenge"}
caller:   {"proof", "challenge"}
listener: {"proof"}, or {"error"}

A proof covers the role, both challenges and the listener's endpoint. So it is worth nothing when it
is echoed, replayed, or passed on by whoever answered at another address.
"""

import errno
import hmac
import json
import os
import socket
import time
from collections.abc import Sequence

from roundel.core.rendezvous import network, protocol
from roundel.core.rendezvous.protocol import BROKEN, Channel, Message, ProtocolError, field

_HEAD_START_S = 0.1  # Of an endpoint over the next, so that all callers tend to use one network.
_REDIAL_S = 10.0  # A listener whose backlog overflowed may never speak, so we call again.
_RETRY_S = 0.05
# A crowded listener hangs up on some callers, or has no room in its backlog.
_CROWDED = (EOFError, ConnectionResetError, BrokenPipeError, BlockingIOError)


class UnreachableError(Exception):
    """Says what happened at each endpoint."""


def proof(secret: str, role: str, endpoint: str, challenges: Sequence[str]) -> str:
    text = json.dumps([role, endpoint, *challenges])
    return hmac.new(os.fsencode(secret), text.encode(), "sha256").hexdigest()


def proves(message: Message, expected: str) -> bool:
    given = message.get("proof")
    return isinstance(given, str) and given.isascii() and hmac.compare_digest(given, expected)


def dial(endpoints: Sequence[str], secret: str, deadline: float) -> tuple[Channel, str]:
    """Tries the endpoints side by side, and gives the first that proves the secret.

    Raises UnreachableError once all have refused, or at the deadline.
    """
    now = time.monotonic()
    due = {endpoint: now + index * _HEAD_START_S for index, endpoint in enumerate(endpoints)}
    outcomes = dict.fromkeys(endpoints, "no answer")
    calls: dict[str, _Call] = {}
    try:
        while due and (now := time.monotonic()) < deadline:
            endpoint = min(due, key=due.__getitem__)
            try:
                if due[endpoint] <= now:
                    due[endpoint] = now + _REDIAL_S
                    if endpoint in calls:
                        calls[endpoint].channel.close()
                    calls[endpoint] = _Call(endpoint, secret)
                    calls[endpoint].start()
                    continue
                by_fd = {call.channel.socket.fileno(): each for each, call in calls.items()}
                for fd in protocol.wait(dict.fromkeys(by_fd, False), min(due[endpoint], deadline)):
                    endpoint = by_fd[fd]
                    if calls[endpoint].advance():
                        return calls.pop(endpoint).channel, endpoint
            except BROKEN as error:
                outcomes[endpoint] = getattr(error, "strerror", None) or str(error)
                if endpoint in calls:
                    calls.pop(endpoint).channel.close()
                due[endpoint] = time.monotonic() + _RETRY_S
                if not isinstance(error, _CROWDED):
                    del due[endpoint]
                    if due and not calls:
                        due[min(due, key=due.__getitem__)] = now
    finally:
        for call in calls.values():
            call.channel.close()
    places = (each if network.address_of(each) else "on this host" for each in outcomes)
    raise UnreachableError("; ".join(map("{}: {}".format, places, outcomes.values())))


class _Call:
    def __init__(self, endpoint: str, secret: str) -> None:
        family, self._address = network.parse(endpoint)
        self.channel = Channel(socket.socket(family, socket.SOCK_STREAM))
        self._endpoint, self._secret = endpoint, secret
        self._expected: str | None = None

    def start(self) -> None:
        code = self.channel.socket.connect_ex(self._address)
        if code not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))

    def advance(self) -> bool:
        """Whether the handshake is complete."""
        try:
            message = self.channel.read()
        except BlockingIOError:
            return False
        if self._expected is None:
            challenges = field(message, "challenge", str), protocol.new_token()
            mine = proof(self._secret, "caller", self._endpoint, challenges)
            self._expected = proof(self._secret, "listener", self._endpoint, challenges)
            self.channel.write({"proof": mine, "challenge": challenges[1]})
            return False
        if "error" in message:
            raise ProtocolError("what answered refused ROUNDEL_SECRET_KEY")
        if not proves(message, self._expected):
            raise ProtocolError("what answered doesn't know the job's secret")
        self.channel.limit = protocol.MAX_MESSAGE_BYTES
        return True
