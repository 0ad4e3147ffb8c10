"""A rank's end of the rendezvous."""

import contextlib
import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import roundel
from roundel.cluster.topology import cap_by_quota
from roundel.core.errors import HorovodInternalError
from roundel.core.rendezvous import protocol
from roundel.core.rendezvous.foreign import refuse_foreign_launcher
from roundel.core.settings import SettingError, Variables

_LAST_ANSWER_S = 5.0  # How long the launcher gets to say who is missing, after a time-out.
_LONGEST_TIMEOUT_S = 2e6  # The most that a socket takes; anything longer means never.


class _Link:
    """The descriptors that a rank holds for one generation."""

    def __init__(self) -> None:
        self.connection: socket.socket | None = None
        self.fds: list[int] = []
        _open_links.add(self)

    def close(self, announce: bool = True) -> None:
        try:
            _open_links.remove(self)  # Atomic, so only one of two threads goes on.
        except KeyError:
            return
        if self.connection is not None:
            if announce:
                with contextlib.suppress(OSError):
                    protocol.send(self.connection, {"kind": "leave"})
            self.connection.close()
        for fd in self.fds:
            os.close(fd)


_open_links: set[_Link] = set()


def _close_in_child() -> None:
    """A forked child isn't the rank: it must neither speak for it nor hide its death."""
    for link in list(_open_links):
        link.close(announce=False)


os.register_at_fork(after_in_child=_close_in_child)


@dataclass(frozen=True)
class Membership:
    """A rank's place in one generation of a world, from `init` to `shutdown`.

    `cores` is how many cores the members on this host may use together. `segment_fd` is a file in
    memory that they share; it starts empty, and is valid until `close`.
    """

    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    is_homogeneous: bool
    host: str
    cores: int
    segment_fd: int
    hosts: tuple[str, ...]
    host_of: tuple[int, ...]
    parent_fd: int | None
    child_fds: tuple[int, ...]
    address: str
    launcher: str | None
    launcher_ranks: tuple[int, ...]
    launcher_size: int
    launcher_local_rank: int
    launcher_local_size: int
    _link: _Link = field(repr=False)

    def close(self) -> None:
        """Leaves the world; harmless to repeat.

        Call it before the other ranks can notice, for the launcher blames the first to leave.
        """
        self._link.close()


def connect(
    members: Sequence[int] | None,
    timeout_s: float,
    environ: Mapping[str, str] = os.environ,
    comm: Any = None,
) -> Membership:
    """Waits until all `members` have called it with the same list; a `timeout_s` of 0 means never.

    `members` are launcher ranks, in the order of their new ranks. None means the whole job.
    """
    if comm is not None:
        raise NotImplementedError("init: a communicator can't form a world yet.")
    variables = Variables(environ)
    address = variables.text("RENDEZVOUS")
    if address is None:
        refuse_foreign_launcher(environ)
        rank, size, secret = 0, 1, ""
    else:
        rank, size, secret = _identity(variables)
    world = protocol.check_members(members, rank, size)
    cpus = sorted(os.sched_getaffinity(0))
    link = _Link()
    try:
        if address is None:
            link.fds.append(protocol.new_segment())
            cores = cap_by_quota(len(cpus))
        else:
            request = {"version": roundel.__version__, "rank": rank, "members": world, "cpus": cpus}
            cores = _join(link, address, secret, request, timeout_s)
    except BaseException:
        link.close()
        raise
    return Membership(
        rank=world.index(rank),
        size=len(world),
        local_rank=world.index(rank),
        local_size=len(world),
        cross_rank=0,
        cross_size=1,
        is_homogeneous=True,
        host=socket.gethostname(),
        cores=cores,
        segment_fd=link.fds[0],
        hosts=(socket.gethostname(),),
        host_of=(0,) * len(world),
        parent_fd=None,
        child_fds=(),
        address="127.0.0.1",
        launcher=None if address is None else "roundel",
        launcher_ranks=world,
        launcher_size=size,
        launcher_local_rank=rank,
        launcher_local_size=size,
        _link=link,
    )


def _identity(variables: Variables) -> tuple[int, int, str]:
    for name in ("RANK", "SIZE", "SECRET_KEY"):
        if variables.text(name) is None:
            raise SettingError(
                f"ROUNDEL_RENDEZVOUS is set but ROUNDEL_{name} is not. "
                "Pass on all the variables that the launcher sets."
            )
    rank, size = variables.integer("RANK", 0), variables.integer("SIZE", 1)
    if not 1 <= size <= protocol.MAX_RANKS:
        raise variables.error("SIZE", f"from 1 to {protocol.MAX_RANKS}")
    if rank >= size:
        raise variables.error("RANK", f"below the job's size, {size}")
    return rank, size, variables.text("SECRET_KEY") or ""


def _join(
    link: _Link, address: str, secret: str, request: protocol.Message, timeout_s: float
) -> int:
    """Returns the world's cores, and leaves the connection and the segment in `link`."""
    timeout = timeout_s if 0 < timeout_s < _LONGEST_TIMEOUT_S else None
    started = time.monotonic()
    try:
        link.connection = connection = protocol.new_socket()
        connection.settimeout(None)  # With a time-out, a full backlog fails instead of waiting.
        connection.connect(protocol.abstract_address(address))
        connection.settimeout(timeout and max(timeout, _LAST_ANSWER_S))
        _authenticate(connection, secret)
        protocol.send(connection, {"kind": "join", **request})
        connection.settimeout(timeout and max(started + timeout - time.monotonic(), 0.001))
        try:
            reply = _reply(connection, link.fds)
        except TimeoutError:
            connection.settimeout(_LAST_ANSWER_S)
            protocol.send(connection, {"kind": "timeout", "seconds": float(timeout_s)})
            reply = _reply(connection, link.fds)
        if not link.fds:
            raise HorovodInternalError("init: too many files are open. Raise `ulimit -n`.")
        return int(reply["cores"])
    except TimeoutError:
        raise HorovodInternalError(
            f"init: the launcher has not answered in {timeout_s:g} s. Is it suspended?"
        ) from None
    except (OSError, EOFError, protocol.ProtocolError) as error:
        raise HorovodInternalError(
            f"init: rank {request['rank']} can't reach its launcher ({error}). The launcher has "
            "ended, or runs on another host or in another network namespace."
        ) from None


def _authenticate(connection: socket.socket, secret: str) -> None:
    answer = protocol.proof(secret, "rank", _reply(connection).get("challenge"))
    challenge = protocol.new_token()
    protocol.send(connection, {"proof": answer, "challenge": challenge})
    if not protocol.proves(_reply(connection), secret, "server", challenge):
        raise protocol.ProtocolError("what answered doesn't know the job's secret")


def _reply(connection: socket.socket, fds: list[int] | None = None) -> protocol.Message:
    message = protocol.receive(connection, fds)
    if "error" in message:
        raise HorovodInternalError(f"init: {message['error']}")
    return message
