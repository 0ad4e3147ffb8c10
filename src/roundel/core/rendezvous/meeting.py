"""Forms a world without Roundel's launcher: its first rank runs the server during `init`."""

import atexit
import contextlib
import hashlib
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from roundel.core.errors import HorovodInternalError
from roundel.core.log import log
from roundel.core.packages import find_package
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
_COMPLAINT_S = 10.0  # Of calling in vain, before a rank says so on the board.
_GONE_S = 1.0  # A ticket that is being replaced may seem to be missing for a moment.
_WATCH_S = 0.5
_REMINDER_S = 30.0
SHARING_ADVICE = (
    "set ROUNDEL_RENDEZVOUS_DIR to a folder that all hosts share, install mpi4py for the "
    "launcher's MPI, or start the job with `roundel run`."
)
_NAMESPACE_ADVICE = (
    "The launcher's variables put all ranks on one host, so they must share a network namespace."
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
        self._obstacle = ""  # Why this rank can't reach the server.
        self._has_ticket = self._has_reminded = False
        task = request.task
        # PyTorch's jobs are known by their ports, and containers may share folders but not those.
        machine = network.machine() if one_host and task.launcher == "torchrun" else ""
        self._world = repr((os.geteuid(), machine, task.launcher, task.job, request.members))
        self._has_board = has_board
        self.board = self._board("ticket")

    def _board(self, topic: str) -> Board | None:
        """None if nothing tells this job from another that uses the same folders."""
        environ, task = self.request.environ, self.request.task
        text = f"{self._world} {_generations[self._world]} {topic}"
        key = hashlib.sha256(text.encode()).hexdigest()[:32]
        if not self._has_board:
            return None
        if folder := Variables(environ).text("RENDEZVOUS_DIR"):
            return Files([Path(folder)], key)
        if not task.job:
            return None
        if self.one_host:
            return Files([Path("/dev/shm"), Path("/tmp")], key)
        if task.launcher == "torchrun" and find_package("torch"):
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
            if isinstance(self.board, Files):
                # Once this rank exits, the launcher may kill the first before it can clean up.
                atexit.register(self.board.clear)
            raise
        _generations[self._world] += 1
        return membership

    def _post(self, ticket: Ticket, has_mpi: bool) -> None:
        try:
            if self.board:
                self.board.post(ticket.encode())
        except HorovodInternalError:
            if not has_mpi:
                raise

    def _host(self, server: Server) -> Membership:
        """Stays until the others have their answers, or have heard why there are none."""
        request, count = self.request, len(self.request.members)
        complaints = self._board(server.ticket.secret)
        try:
            with _meanwhile(_WATCH_S, lambda: self._watch(server, complaints)):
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

    def _watch(self, server: Server, complaints: Board | None) -> None:
        with contextlib.suppress(HorovodInternalError):
            if complaints and (complaint := complaints.look()):
                server.fail(complaint.decode(errors="replace"))
        self._remind(server.awaited)

    def _remind(self, awaited: Callable[[], str | None]) -> None:
        if self._has_reminded or time.monotonic() < self.request.started + _REMINDER_S:
            return
        if ranks := awaited():
            self._has_reminded = True
            text = f"init has waited {_REMINDER_S:g} s for {ranks}. {self._advice()}"
            log(Settings.read(self.request.environ), text)

    def _visit(self) -> Membership:
        """The first rank says who is missing, unless that rank is. Then the last one does."""
        request, first = self.request, self._name(self.request.members[0])
        is_last = request.task.rank == request.members[-1]

        def awaited() -> str | None:
            return first if is_last and (self._obstacle or not self._has_ticket) else None

        with _meanwhile(_WATCH_S, lambda: self._remind(awaited)), contextlib.ExitStack() as undo:
            return self._call(first, undo)

    def _call(self, first: str, undo: contextlib.ExitStack) -> Membership:
        """A ticket that leads nowhere may be stale, and then the first rank replaces it.

        If instead that rank is waiting, it reads the complaint, fails, and takes the ticket down.
        """
        request, away_s = self.request, come_back_s(len(self.request.members))
        pause_s, slowest_s = _FIRST_LOOK_S, max(_SLOWEST_LOOK_S, away_s)
        tried, tried_at, complains_at = None, math.inf, math.inf
        while True:
            now = time.monotonic()
            if ticket := self.ticket or (self.board and Ticket.decode(self.board.look())):
                self._has_ticket = True
                if ticket != tried:
                    tried, complains_at = ticket, now + _COMPLAINT_S + 10 * away_s
                try:
                    return client.join(request, ticket, first, _FIRST_CONTACT_S + slowest_s)
                except UnreachableError as error:
                    advice = NETWORK_ADVICE if ticket.addresses else _NAMESPACE_ADVICE
                    self._obstacle = f"{request.host} can't reach {first} ({error}). {advice}"
                if (tried_at := time.monotonic()) > complains_at:
                    complains_at = math.inf
                    self._complain(ticket, undo)
                if self.ticket and complains_at == math.inf:  # What MPI brings is never stale.
                    raise HorovodInternalError(f"init: {self._obstacle}")
            elif now > tried_at + _GONE_S:
                raise HorovodInternalError(f"init: {self._obstacle}")
            if now >= request.deadline:
                raise HorovodInternalError(
                    f"init: {first} did not call init within {request.timeout_s:g} s. "
                    + self._advice()
                )
            time.sleep(max(0, min(pause_s, request.deadline - time.monotonic())))
            pause_s = min(1.5 * pause_s, slowest_s)

    def _complain(self, ticket: Ticket, undo: contextlib.ExitStack) -> None:
        if complaints := self._board(ticket.secret):
            undo.callback(complaints.clear)
            with contextlib.suppress(HorovodInternalError):
                complaints.post(self._obstacle.encode(errors="replace"))

    def _advice(self) -> str:
        if self._obstacle:
            return f"Or {self._obstacle}"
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


@contextlib.contextmanager
def _meanwhile(period_s: float, chore: Callable[[], None]) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(period_s):
            chore()

    thread = threading.Thread(target=repeat, name="roundel-waiting", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
