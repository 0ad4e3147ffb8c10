"""Once a world is complete: the leaders form their tree, and each hands its host a segment."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from roundel import _native
from roundel.cluster.topology import cap_by_quota
from roundel.core.errors import HorovodInternalError
from roundel.core.rendezvous import network, protocol
from roundel.core.rendezvous.door import Caller, Door
from roundel.core.rendezvous.handshake import UnreachableError, dial
from roundel.core.rendezvous.protocol import BROKEN, Channel, Message, ProtocolError, field
from roundel.core.rendezvous.ranks import name_ranks, name_some, unpack

NETWORK_ADVICE = (
    "Hosts must reach each other over TCP: check the firewall, or name the interface to use with "
    "--network-interfaces or HOROVOD_GLOO_IFACE."
)


@dataclass(frozen=True)
class Wires:
    hosts: tuple[str, ...]
    host_of: tuple[int, ...]
    cores: int
    address: str
    segment_fd: int
    parent_fd: int | None = None
    child_fds: tuple[int, ...] = ()


def new_segment() -> int:
    """An empty file in memory. It has no name, so a kill leaves nothing behind."""
    # Pythons built on glibc 2.17 lack the function, and old kernels the call.
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create("roundel")
    path = f"/dev/shm/roundel-{protocol.new_token()}"
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)  # noqa: PTH108
    return fd


class Wiring:
    """Any rank may turn out to lead its host, so each listens from before it joins to `close`.

    The descriptors that it makes go to `fds`, whose owner closes them.
    """

    def __init__(self, rank: int, secret: str, addresses: Sequence[str], fds: list[int]) -> None:
        self.call = protocol.new_token()
        self._rank, self._secret, self._addresses, self._fds = rank, secret, addresses, fds
        self._remote = network.listen_on(addresses)
        self._local = network.listen_locally()

    def endpoints(self, proven: str) -> list[str]:
        """The Unix socket, and then the others. `proven` is an address known to lead somewhere."""
        remote = map(network.endpoint_of, self._remote)
        ordered = sorted(remote, key=lambda each: network.address_of(each) != proven)
        return [network.endpoint_of(self._local), *ordered]

    def wire(self, answer: Message, deadline: float) -> Wires:
        if "leader" in answer:
            self.close()
            return self._follow(answer["leader"], deadline)
        return self._lead(answer, deadline)

    def close(self) -> None:
        for listener in (self._local, *self._remote):
            listener.close()

    def _follow(self, leader: Message, deadline: float) -> Wires:
        fds: list[int] = []
        try:
            with contextlib.closing(self._dial(leader, leader["at"][:1], deadline)) as channel:
                reply = channel.receive(deadline, fds)
        except (*BROKEN, UnreachableError):
            raise HorovodInternalError(
                f"init: rank {leader['rank']} ({leader['host']}), which connects this host to the "
                "others, has failed to. Its own error says why."
            ) from None
        finally:
            self._fds += fds
        if not fds:
            raise HorovodInternalError("init: too many files are open. Raise `ulimit -n`.")
        hosts, host_of = tuple(reply["hosts"]), unpack(reply["host_of"])
        return Wires(hosts, host_of, reply["cores"], reply["address"], fds[0])

    def _lead(self, answer: Message, deadline: float) -> Wires:
        hosts, host_of = tuple(answer["layout"]["hosts"]), unpack(answer["layout"]["host_of"])
        here = host_of[self._rank]
        children = _native.tree_children(here, len(hosts)) if hosts[1:] else []
        leaders = [host_of.index(child) for child in children]
        used: list[str] = []  # This host's addresses in the tree.

        def own(connection: socket.socket) -> int:
            used.append(connection.getsockname()[0])
            self._fds.append(connection.detach())
            return self._fds[-1]

        parent = answer.get("parent")
        parent_fd = own(self._call_parent(parent, hosts[here], deadline)) if parent else None
        child_fds: dict[int, int] = {}

        def adopt(door: Door, caller: Caller, rank: int) -> None:
            child_fds[rank] = own(door.release(caller))

        if missing := self._receive(self._remote, leaders, adopt, deadline):
            names = name_some([hosts[host_of[rank]] for rank in sorted(missing)])
            raise HorovodInternalError(
                f"init: {name_ranks(missing)} ({names}) did not connect to {hosts[here]} at "
                f"{', '.join(self._addresses)}. {NETWORK_ADVICE}"
            )
        allowed = [address for address in used if address in self._addresses]
        address = [*allowed, *self._addresses][0] if used else network.LOOPBACK
        cores = cap_by_quota(answer["cpus"])
        self._fds.append(segment := new_segment())

        def supply(door: Door, caller: Caller, _: int) -> None:
            door.dismiss(caller, {**answer["layout"], "cores": cores, "address": address}, segment)

        others = [rank for rank, host in enumerate(host_of) if host == here][1:]
        if missing := self._receive([self._local], others, supply, deadline):
            raise HorovodInternalError(
                f"init: {name_ranks(missing)} ({hosts[here]}) called init and then went silent."
            )
        ordered = tuple(child_fds[rank] for rank in leaders)
        return Wires(hosts, host_of, cores, address, segment, parent_fd, ordered)

    def _call_parent(self, parent: Message, here: str, deadline: float) -> socket.socket:
        try:
            return self._dial(parent, parent["at"][1:], deadline).socket
        except (OSError, UnreachableError) as error:
            raise HorovodInternalError(
                f"init: {here} can't reach rank {parent['rank']} on {parent['host']} "
                f"({str(error) or 'it listens on no address'}). {NETWORK_ADVICE}"
            ) from None

    def _dial(self, contact: Message, endpoints: Sequence[str], deadline: float) -> Channel:
        # A key for each listener, because hosts share some addresses, and we might reach another.
        channel, _ = dial(endpoints, self._secret + contact["call"], deadline)
        try:
            channel.write({"rank": self._rank})
        except OSError:
            channel.close()
            raise
        return channel

    def _receive(
        self,
        listeners: Sequence[socket.socket],
        ranks: Collection[int],
        serve: Callable[[Door, Caller, int], None],
        deadline: float,
    ) -> set[int]:
        """Serves each of `ranks` once, closes the listeners, and gives those that didn't come."""
        missing = set(ranks)

        def greet(caller: Caller, message: Message) -> None:
            rank = field(message, "rank", int)
            if rank not in missing:
                raise ProtocolError("an unexpected rank called")
            missing.remove(rank)
            serve(door, caller, rank)

        with contextlib.closing(Door(listeners, self._secret + self.call, greet)) as door:
            while (missing or door.is_sending()) and time.monotonic() < deadline:
                door.wait(deadline)
                door.step()
        return missing
