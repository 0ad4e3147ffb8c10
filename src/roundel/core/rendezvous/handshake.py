"""How both ends of a connection prove the secret without sending it, and the caller's part in that.

listener: {"challenge"}
caller:   {"proof", "challenge"}
listener: {"proof"}, or {"error"}

A proof covers the role, both challenges and the listener's endpoint. So it is worth nothing when it
is echoed, replayed, or passed on by whoever answered at another address.
"""

import contextlib
import hmac
import json
import math
import os
import socket
import time
from collections.abc import Sequence

from roundel.core.rendezvous import network, protocol
from roundel.core.rendezvous.protocol import BROKEN, Channel, Message, ProtocolError, field

_HEAD_START_S = 0.1  # Of an endpoint over the next, so that all callers tend to use one network.
_ROUND_S = 10.0  # A listener whose backlog overflowed may never speak, so we call again.
_RETRY_S = 0.05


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
    outcomes = dict.fromkeys(endpoints, "no answer")
    hopeful = list(outcomes)
    while hopeful and time.monotonic() < deadline:
        failures: dict[str, Exception] = {}
        if call := _race(hopeful, secret, min(deadline, time.monotonic() + _ROUND_S), failures):
            return call.channel, call.endpoint
        for endpoint, error in failures.items():
            outcomes[endpoint] = getattr(error, "strerror", None) or str(error)
            # A crowded listener hangs up on some callers, or has no room in its backlog.
            if not isinstance(
                error, EOFError | ConnectionResetError | BrokenPipeError | _FullError
            ):
                hopeful.remove(endpoint)
        if hopeful:
            time.sleep(_RETRY_S)
    places = (each if network.address_of(each) else "on this host" for each in outcomes)
    raise UnreachableError("; ".join(map("{}: {}".format, places, outcomes.values())))


class _FullError(OSError):
    pass


class _Call:
    def __init__(self, endpoint: str, secret: str) -> None:
        family, address = network.parse(endpoint)
        self.endpoint = endpoint
        self.channel = Channel(socket.socket(family, socket.SOCK_STREAM))
        self._secret = secret
        self._expected: str | None = None
        try:
            self.channel.socket.connect(address)
        except BlockingIOError:
            if family == socket.AF_UNIX:
                self.channel.close()
                raise _FullError("too many callers") from None
        except OSError:
            self.channel.close()
            raise

    def advance(self) -> None:
        """Raises BlockingIOError until the handshake is complete."""
        if self._expected is None:
            challenges = field(self.channel.read(), "challenge", str), protocol.new_token()
            mine = proof(self._secret, "caller", self.endpoint, challenges)
            self._expected = proof(self._secret, "listener", self.endpoint, challenges)
            self.channel.write({"proof": mine, "challenge": challenges[1]})
        reply = self.channel.read()
        if "error" in reply:
            raise ProtocolError("what answered refused ROUNDEL_SECRET_KEY")
        if not proves(reply, self._expected):
            raise ProtocolError("what answered doesn't know the job's secret")
        self.channel.limit = protocol.MAX_MESSAGE_BYTES


def _race(
    endpoints: Sequence[str], secret: str, deadline: float, failures: dict[str, Exception]
) -> _Call | None:
    untried, next_start = list(endpoints), 0.0
    calls: dict[int, _Call] = {}
    try:
        while (untried or calls) and time.monotonic() < deadline:
            if untried and (not calls or time.monotonic() >= next_start):
                endpoint, next_start = untried.pop(0), time.monotonic() + _HEAD_START_S
                try:
                    call = _Call(endpoint, secret)
                    calls[call.channel.socket.fileno()] = call
                except OSError as error:
                    failures[endpoint] = error
                continue
            until = min(deadline, next_start if untried else math.inf)
            for fd in protocol.wait(dict.fromkeys(calls, False), until):
                try:
                    with contextlib.suppress(BlockingIOError):
                        calls[fd].advance()
                        return calls.pop(fd)
                except BROKEN as error:
                    failures[calls[fd].endpoint] = error
                    calls.pop(fd).channel.close()
        return None
    finally:
        for call in calls.values():
            call.channel.close()
