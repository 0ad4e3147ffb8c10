"""Forms a world without Roundel's launcher: its first rank runs the server during `init`."""

import atexit
import contextlib
import hashlib
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from roundel.core.errors import HorovodInternalError
from roundel.core.log import log
from roundel.core.rendezvous import client, network
from roundel.core.rendezvous.boards import Board, Files, Store
from roundel.core.rendezvous.client import GRACE_S, Request
from roundel.core.rendezvous.handshake import UnreachableError
from roundel.core.rendezvous.membership import Membership
from roundel.core.rendezvous.server import Server, come_back_s
from roundel.core.rendezvous.ticket import Ticket
from roundel.core.rendezvous.wiring import NETWORK_ADVICE
from roundel.core.settings import Settings, Variables

_FIRST_LOOK_S = 0.005
_SLOWEST_LOOK_S = 0.2  # In a small job.
_FIRST_CONTACT_S = 3.0  # Before we look whether a newer ticket has replaced ours.
_REMINDER_S = 60.0
SHARING_ADVICE = (
    "set ROUNDEL_RENDEZVOUS_DIR to a folder that all hosts share, install mpi4py for the "
    "launcher's MPI, or start the job with `roundel run`."
)

_generations: Counter[str] = Counter()  # How often each world has formed in this process.


class Meeting:
    """One rank's part. `one_host` must be the same on all of them."""

    def __init__(self, request: Request, one_host: bool, has_board: bool = True) -> None:
        self.request = request
        self.one_host = one_host
        self.serves = request.task.rank == request.members[0]
        self.ticket: Ticket | None = None  # The server's own, or one that came through MPI.
        self._server: Server | None = None
        task = request.task
        machine = network.machine() if one_host else ""  # Containers may share folders and ports.
        self._world = repr((os.geteuid(), machine, task.launcher, task.job, request.members))
        self.board = self._choose_board() if has_board else None

    def _choose_board(self) -> Board | None:
        """None if nothing tells this job from another that uses the same folders."""
        environ, task = self.request.environ, self.request.task
        text = f"{self._world} {_generations[self._world]}"
        key = hashlib.sha256(text.encode()).hexdigest()[:32]
        if folder := Variables(environ).text("RENDEZVOUS_DIR"):
            return Files([Path(folder)], key)
        if not task.job:
            return None
        if self.one_host:
            return Files([Path("/dev/shm"), Path("/tmp")], key)
        if task.launcher == "torchrun":
            return Store(environ, task.rank, key, self.request.deadline)
        folders = [Path(environ["HOME"])] if environ.get("HOME") else []
        with contextlib.suppress(OSError):
            folders.append(Path.cwd())
        return Files(list(dict.fromkeys(folders)), key) if folders else None

    @contextlib.contextmanager
    def serving(self, has_mpi: bool) -> Iterator[None]:
        """Runs the server and posts its ticket, if this rank is to."""
        if not self.serves:
            yield
            return
        request = self.request
        try:
            addresses = [] if self.one_host else network.own_addresses(request.environ)
            server = Server(request.size, addresses, (), request.task.slots, self._advice())
        except OSError as error:
            raise HorovodInternalError(f"init: on {request.host}, {error}.") from None
        self._server, self.ticket = server, server.ticket
        with server:
            try:
                self._post(server.ticket, has_mpi)
                yield
            finally:
                if self.board:
                    self.board.clear()

    def attend(self) -> Membership:
        """Call it within `serving`."""
        try:
            membership = self._host(self._server) if self._server else self._visit()
        except HorovodInternalError:
            if isinstance(self.board, Files) and time.monotonic() >= self.request.deadline:
                # Once this rank exits, the launcher may kill the first before it can clean up.
                atexit.register(self.board.clear)
            raise
        _generations[self._world] += 1
        return membership

    def _post(self, ticket: Ticket, has_mpi: bool) -> None:
        try:
            if self.board:
                self.board.post(ticket)
        except HorovodInternalError:
            if not has_mpi:
                raise

    def _host(self, server: Server) -> Membership:
        """Stays until the others have their answers, or have heard why there are none."""
        request, count = self.request, len(self.request.members)
        try:
            membership = client.join(request, server.ticket, "its own server", GRACE_S)
        except UnreachableError as error:
            raise HorovodInternalError(f"init: can't reach its own server ({error}).") from None
        except HorovodInternalError as error:
            server.fail(str(error).removeprefix("init: "))
            patience_s = min(GRACE_S, max(request.deadline - time.monotonic(), 0))
            server.drain(count, time.monotonic() + patience_s + 2 * come_back_s(count))
            raise
        try:
            server.drain(count, request.extended_deadline())
        except BaseException:
            membership.close()
            raise
        return membership

    def _visit(self) -> Membership:
        request, first = self.request, self._name(self.request.members[0])
        slowest_s = max(_SLOWEST_LOOK_S, come_back_s(len(request.members)))
        pause_s, obstacle = _FIRST_LOOK_S, ""
        # One rank speaks for all, and the last is the least likely to share the first's host.
        reminder = request.started + _REMINDER_S if request.task.rank == request.members[-1] else 0
        while True:
            is_last = time.monotonic() >= request.deadline
            if ticket := self.ticket or (self.board and self.board.look()):
                try:
                    return client.join(request, ticket, first, _FIRST_CONTACT_S + slowest_s)
                except UnreachableError as error:
                    obstacle = f"Or {request.host} can't reach it ({error}). {NETWORK_ADVICE}"
            advice = obstacle or self._advice()
            if is_last:
                raise HorovodInternalError(
                    f"init: {first} did not call init within {request.timeout_s:g} s. {advice}"
                )
            if 0 < reminder < time.monotonic():
                reminder = 0
                waited = f"{first} has not called init in {_REMINDER_S:g} s"
                log(Settings.read(request.environ), f"init is still waiting: {waited}. {advice}")
            time.sleep(max(0, min(pause_s, request.deadline - time.monotonic())))
            pause_s = min(1.5 * pause_s, slowest_s)

    def _advice(self) -> str:
        advice = "If ranks start slowly, raise ROUNDEL_START_TIMEOUT."
        if isinstance(self.board, Files) and not self.one_host:
            advice += (
                f" Ranks also count as missing if they don't share the files {self.board.where}. "
            )
            advice += f"In that case, {SHARING_ADVICE}"
        return advice

    def _name(self, rank: int) -> str:
        hosts: Sequence[str] = [self.request.host] if self.one_host else []
        if rank == 0:
            hosts = hosts or list(self.request.task.slots)
        return f"rank {rank}" + (f" ({hosts[0]})" if hosts else "")
