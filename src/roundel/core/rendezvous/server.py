"""The launcher's end of the rendezvous."""

import contextlib
import os
import select
import socket
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import roundel
from roundel.cluster.topology import cap_by_quota
from roundel.core.rendezvous import protocol
from roundel.core.rendezvous.protocol import MAX_RANKS, Message, ProtocolError, name_ranks

SPARE_CONNECTIONS = 64  # Beyond one per rank, for callers that have yet to prove the secret.
_ACCEPT_RETRY_S = 0.01


@dataclass(frozen=True)
class Departure:
    """`abrupt` means that the rank went from a world without closing its membership."""

    rank: int
    abrupt: bool


@dataclass(eq=False)
class _Peer:
    connection: socket.socket
    credentials: bytes
    challenge: str = field(default_factory=protocol.new_token)
    trusted: bool = False
    rank: int | None = None
    members: tuple[int, ...] = ()
    cpus: frozenset[int] = frozenset()
    waiting: bool = False


class Server:
    """Forms worlds out of the `size` ranks of one host, on a thread of its own, until `close`."""

    def __init__(self, size: int, addresses: Sequence[str] = ()) -> None:
        if not 1 <= size <= MAX_RANKS:
            raise ValueError(f"A host runs from 1 to {MAX_RANKS} ranks, not {size}.")
        self._size = size
        self._quota = cap_by_quota(1 << 30)
        self._address = f"roundel-{protocol.new_token()}"
        self._secret = protocol.new_token() + protocol.new_token()
        self._peers: dict[int, _Peer] = {}  # By descriptor, oldest first.
        self._claims: dict[int, _Peer] = {}  # By rank.
        self._exited: set[int] = set()
        self._departures: dict[int, Departure] = {}  # By rank, earliest first.
        self._lock = threading.Lock()
        self._closed = False
        self._listener = protocol.new_socket()
        self._listener.bind(protocol.abstract_address(self._address))
        self._listener.listen(MAX_RANKS)
        self._listener.setblocking(False)
        self._epoll = select.epoll()
        self._epoll.register(self._listener, select.EPOLLIN)
        self._thread = threading.Thread(target=self._serve, name="roundel-rendezvous", daemon=True)
        self._thread.start()

    def variables(self, rank: int) -> dict[str, str]:
        """What `connect` needs in the environment of `rank`."""
        return {
            "ROUNDEL_RENDEZVOUS": self._address,
            "ROUNDEL_SECRET_KEY": self._secret,
            "ROUNDEL_RANK": str(rank),
            "ROUNDEL_SIZE": str(self._size),
        }

    def rank_exited(self, rank: int) -> None:
        """Fails everyone who waits for `rank`, now or later."""
        with self._lock:
            self._step()
            self._exited.add(rank)
            self._departures.setdefault(rank, Departure(rank, abrupt=False))
            for peer in list(self._claims.values()):
                if peer.waiting and rank in peer.members:
                    self._refuse(peer, _has_exited([rank]))

    def departures(self) -> list[Departure]:
        """The ranks that have left a world or exited, and not come back; the earliest first."""
        with self._lock:
            self._step()
            return list(self._departures.values())

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._listener.shutdown(socket.SHUT_RDWR)  # Wakes the thread.
        self._thread.join()
        for peer in list(self._peers.values()):
            self._drop(peer)
        self._listener.close()
        self._epoll.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self) -> None:
        # Events are taken only under the lock, so that a caller can bring the state up to date.
        activity = select.poll()
        activity.register(self._epoll, select.POLLIN)
        while not self._closed:
            activity.poll()
            with self._lock:
                self._step()

    def _step(self) -> None:
        if self._closed:
            return
        for fd, _ in self._epoll.poll(0, len(self._peers) + 1):
            if fd == self._listener.fileno():
                self._accept()
            elif fd in self._peers:
                self._read(self._peers[fd])

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # Out of descriptors, most likely. The caller stays in the backlog.
            time.sleep(_ACCEPT_RETRY_S)
            return
        connection.setblocking(False)
        peer = _Peer(connection, connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        self._peers[connection.fileno()] = peer
        # Edge-triggered events come in the order in which they happened, however late we look.
        self._epoll.register(connection, select.EPOLLIN | select.EPOLLET)
        _tell(peer, {"challenge": peer.challenge})
        if len(self._peers) > self._size + SPARE_CONNECTIONS:
            strangers = [each for each in self._peers.values() if not each.trusted]
            held = Counter(each.credentials for each in strangers)
            self._drop(max(strangers, key=lambda each: held[each.credentials]))

    def _read(self, peer: _Peer) -> None:
        try:
            while peer.connection.fileno() >= 0:
                self._handle(peer, protocol.receive(peer.connection))
        except BlockingIOError:
            pass
        except (OSError, EOFError, ProtocolError):
            self._drop(peer, abrupt=True)

    def _handle(self, peer: _Peer, message: Message) -> None:
        kind = message.get("kind")
        if not peer.trusted:
            self._authenticate(peer, message)
        elif kind == "join" and peer.rank is None:
            self._join(peer, message)
        elif kind == "timeout" and isinstance(message.get("seconds"), float):
            if peer.waiting:  # Otherwise its world formed just in time.
                self._refuse(
                    peer,
                    f"{name_ranks(self._missing(peer))} did not call init within "
                    f"{message['seconds']:g} s. If ranks start slowly, raise --start-timeout.",
                )
        else:
            self._drop(peer, abrupt=kind != "leave")

    def _authenticate(self, peer: _Peer, message: Message) -> None:
        if protocol.proves(message, self._secret, "rank", peer.challenge):
            _tell(peer, {"proof": protocol.proof(self._secret, "server", message.get("challenge"))})
            peer.trusted = True
        else:
            self._refuse(peer, "the launcher refused ROUNDEL_SECRET_KEY: it is not this job's.")

    def _join(self, peer: _Peer, request: Message) -> None:
        if request.get("version") != roundel.__version__:
            self._refuse(
                peer,
                f"this rank runs Roundel {request.get('version')!s:.40}, but its launcher runs "
                f"{roundel.__version__}. Start both from the same installation.",
            )
            return
        try:
            rank = int(request["rank"])
            peer.members = protocol.check_members(list(request["members"]), rank, self._size)
            peer.cpus = frozenset(request["cpus"])
        except (KeyError, TypeError, ValueError, OverflowError):
            self._refuse(peer, f"the request doesn't fit this job of {self._size} ranks.")
            return
        if rank in self._claims:
            self._refuse(
                peer,
                f"another process is already rank {rank}. "
                "A process that a rank starts inherits its variables, and must not call init.",
            )
        elif gone := self._exited.intersection(peer.members):
            self._departures.pop(rank, None)
            self._refuse(peer, _has_exited(sorted(gone)))
        else:
            peer.rank, peer.waiting = rank, True
            self._claims[rank] = peer
            self._departures.pop(rank, None)
            self._gather(peer)

    def _gather(self, peer: _Peer) -> None:
        present = [self._claims[rank] for rank in peer.members if rank in self._claims]
        for other in present:
            if other.waiting and other.members != peer.members and peer.rank in other.members:
                conflict = (
                    f"rank {other.rank} asks for the world {list(other.members)} and rank "
                    f"{peer.rank} for {list(peer.members)}. They must pass the same comm."
                )
                self._refuse(other, conflict)
                self._refuse(peer, conflict)
                return
        if len(present) == len(peer.members) and not self._missing(peer):
            self._admit(present)

    def _missing(self, peer: _Peer) -> list[int]:
        here = {
            rank
            for rank, other in self._claims.items()
            if other.waiting and other.members == peer.members
        }
        return [rank for rank in peer.members if rank not in here]

    def _admit(self, world: list[_Peer]) -> None:
        try:
            segment = protocol.new_segment()
        except OSError as error:
            for peer in world:
                self._refuse(peer, f"the launcher can't create shared memory: {error.strerror}.")
            return
        cores = min(len({cpu for peer in world for cpu in peer.cpus}), self._quota)
        for peer in world:
            peer.waiting = False
            _tell(peer, {"cores": cores}, segment)
        os.close(segment)

    def _refuse(self, peer: _Peer, reason: str) -> None:
        _tell(peer, {"error": reason})
        # Closing with a message unread would reset the connection before the rank read the reason.
        with contextlib.suppress(OSError):
            peer.connection.shutdown(socket.SHUT_RDWR)
            while peer.connection.recv(1):
                pass
        self._drop(peer)

    def _drop(self, peer: _Peer, abrupt: bool = False) -> None:
        del self._peers[peer.connection.fileno()]
        self._epoll.unregister(peer.connection)
        peer.connection.close()
        if peer.rank is not None:
            del self._claims[peer.rank]
            self._departures[peer.rank] = Departure(peer.rank, abrupt)


def _tell(peer: _Peer, message: Message, fd: int | None = None) -> None:
    try:
        protocol.send(peer.connection, message, fd)
    except OSError:
        # Both ends now see the end of the connection, so neither waits for the other.
        with contextlib.suppress(OSError):
            peer.connection.shutdown(socket.SHUT_RDWR)


def _has_exited(ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} exited while others wait for it. Every rank must call init."
