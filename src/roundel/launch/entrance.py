"""Makes links between agents and the launcher, through the rendezvous's proof of a secret."""

import asyncio
import hmac
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from roundel.core.rendezvous.door import Caller, Door
from roundel.core.rendezvous.handshake import dial


class Entrance:
    """Calls `admit` in the running loop with the connection of each agent that calls."""

    def __init__(
        self, listeners: list[socket.socket], secret: str, admit: Callable[[socket.socket], object]
    ) -> None:
        loop = asyncio.get_running_loop()

        def hand_over(caller: Caller, _: object) -> None:
            loop.call_soon_threadsafe(admit, self._door.release(caller))

        self._door = Door(listeners, secret, hand_over)
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="roundel-entrance", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._door.wake()
            self._thread.join()
            self._door.close()

    def _serve(self) -> None:
        while not self._closed:
            self._door.wait()
            self._door.step()


def toggle_job_secret(variables: Mapping[str, str], secret: str) -> dict[str, str]:
    """Hides the job's secret among a rank's variables, for a link over TCP, or shows it again.

    `secret` is the entrance's. It hides only this one value, so the pad is never used twice.
    """
    pad = hmac.digest(secret.encode(), b"job secret", "sha256")
    given = bytes.fromhex(variables["ROUNDEL_SECRET_KEY"])
    toggled = bytes(a ^ b for a, b in zip(given, pad, strict=True))
    return {**variables, "ROUNDEL_SECRET_KEY": toggled.hex()}


def enter(endpoints: Sequence[str], secret: str, timeout_s: float) -> socket.socket:
    """Raises UnreachableError."""
    channel, _ = dial(endpoints, secret, time.monotonic() + timeout_s)
    channel.write({"kind": "agent"})
    return channel.socket
