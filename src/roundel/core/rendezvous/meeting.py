"""Forms a world without Roundel's launcher: its first rank runs the server during `init`."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from roundel.core.errors import HorovodInternalError
from roundel.core.rendezvous import client, network
from roundel.core.rendezvous.boards import Board, Files, Store
from roundel.core.rendezvous.client import GRACE_S, Request
from roundel.core.rendezvous.handshake import UnreachableError
from roundel.core.rendezvous.membership import Membership
from roundel.core.rendezvous.server import Server, come_back_s
from roundel.core.rendezvous.ticket import Ticket
from roundel.core.rendezvous.wiring import NETWORK_ADVICE
from roundel.core.settings import Variables

_FIRST_LOOK_S = 0.005
_SLOWEST_LOOK_S = 0.2  # In a small job.
_FIRST_CONTACT_S = 3.0  # Before we look whether a newer ticket has replaced ours.
SHARING_ADVICE = (
    "Set ROUNDEL_RENDEZVOUS_DIR to a folder that all hosts share, install mpi4py for the "
    "launcher's MPI, or start the job with `roundel run`."
)

_generations: Counter[str] = Counter()  # How often each world has formed in this process.


class Meeting:
    """One rank's part. `one_host` must be the same on all of them."""

    def __init__(self, request: Request, one_host: bool) -> None:
        self.request = request
        self.one_host = one_host
        self.serves = request.task.rank == request.members[0]
        self.ticket: Ticket | None = None  # The server's own, or one that came through MPI.
        task = request.task
        machine = network.machine() if one_host else ""  # Containers may share folders and ports.
        self._world = repr((os.geteuid(), machine, task.launcher, task.job, request.members))

    def board(self) -> Board | None:
        """None if nothing tells this job from another that uses the same folders."""
        environ, task = self.request.environ, self.request.task
        text = f"{self._world} {_generations[self._world]}"
        key = hashlib.sha256(text.encode()).hexdigest()[:32]
        if folder := Variables(environ).text("RENDEZVOUS_DIR"):
            return Files([Path(folder)], key)
        if not task.job:
            return None
        if self.one_host:
            return Files([Path("/dev/shm"), Path(tempfile.gettempdir())], key)
        if task.launcher == "torchrun":
            return Store(environ, task.rank, key, self.request.deadline)
        folders = [Path(environ["HOME"])] if environ.get("HOME") else []
        with contextlib.suppress(OSError):
            folders.append(Path.cwd())
        return Files(list(dict.fromkeys(folders)), key) if folders else None

    @contextlib.contextmanager
    def server(self) -> Iterator[Server | None]:
        """Runs it if this rank is to. Where the block fails, the others are told why."""
        if not self.serves:
            yield None
            return
        request, count = self.request, len(self.request.members)
        try:
            addresses = [] if self.one_host else network.own_addresses(request.environ)
            server = Server(request.size, addresses, slots=request.task.slots)
        except OSError as error:
            raise HorovodInternalError(f"init: on {request.host}, {error}.") from None
        with server:
            self.ticket = server.ticket
            try:
                yield server
            except HorovodInternalError as error:
                server.fail(str(error).removeprefix("init: "))
                patience_s = min(GRACE_S, max(request.deadline - time.monotonic(), 0))
                server.drain(count, time.monotonic() + patience_s + 2 * come_back_s(count))
                raise
            server.drain(count, request.extended_deadline())

    def attend(self, board: Board | None, has_mpi: Callable[[], bool]) -> Membership:
        """Call it within `server`. `has_mpi` says whether `ticket` is set, or may yet be."""
        membership = self._host(board, has_mpi) if self.serves else self._visit(board, has_mpi)
        _generations[self._world] += 1
        return membership

    def _host(self, board: Board | None, has_mpi: Callable[[], bool]) -> Membership:
        assert self.ticket
        try:
            if board:
                try:
                    board.post(self.ticket)
                except HorovodInternalError:
                    if not has_mpi():
                        raise
            return client.join(self.request, self.ticket, "its own server", GRACE_S)
        except UnreachableError as error:
            raise HorovodInternalError(f"init: can't reach its own server ({error}).") from None
        finally:
            if board:
                board.clear()

    def _visit(self, board: Board | None, has_mpi: Callable[[], bool]) -> Membership:
        request, first = self.request, self._name(self.request.members[0])
        slowest_s = max(_SLOWEST_LOOK_S, come_back_s(len(request.members)))
        pause_s, unreachable = _FIRST_LOOK_S, None
        while True:
            is_last = time.monotonic() >= request.deadline
            if ticket := self.ticket or (board and board.look()):
                try:
                    return client.join(request, ticket, first, _FIRST_CONTACT_S + slowest_s)
                except UnreachableError as error:
                    unreachable = error
            if is_last:
                break
            time.sleep(max(0, min(pause_s, request.deadline - time.monotonic())))
            pause_s = min(1.5 * pause_s, slowest_s)
        absent = f"{first} did not call init within {request.timeout_s:g} s"
        if unreachable:
            raise HorovodInternalError(
                f"init: {absent}, or {request.host} can't reach it ({unreachable}). "
                + NETWORK_ADVICE
            )
        if isinstance(board, Files) and not self.one_host and not has_mpi():
            raise HorovodInternalError(
                f"init: {absent}, or {request.host} doesn't see the files that it writes "
                f"{board.where}. {SHARING_ADVICE}"
            )
        raise HorovodInternalError(
            f"init: {absent}. If ranks start slowly, raise ROUNDEL_START_TIMEOUT."
        )

    def _name(self, rank: int) -> str:
        hosts: Sequence[str] = [self.request.host] if self.one_host else []
        if rank == 0:
            hosts = hosts or list(self.request.task.slots)
        return f"rank {rank}" + (f" ({hosts[0]})" if hosts else "")
