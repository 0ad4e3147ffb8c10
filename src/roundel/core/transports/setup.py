"""Connects the transports that a world needs, and says which they are."""

from typing import Any

from roundel._native import Route
from roundel.core import mpi
from roundel.core.log import log
from roundel.core.sharing import share
from roundel.core.transports import choice, nccl, torch_group
from roundel.core.transports import mpi as mpi_transport
from roundel.core.transports.base import DeviceTransport, HostTransport
from roundel.core.transports.carrier import Carrier
from roundel.core.world import World

_DEVICE_ROUTES = {
    Route.TORCH: (torch_group, "PyTorch's device tensors"),
    Route.STREAM: (nccl, "XLA's device tensors"),
}


class Transports:
    """`close` undoes `connect`, also one that failed halfway."""

    def __init__(self, job: World) -> None:
        self._job = job
        self._carrier: Carrier | None = None
        self._between_devices: dict[Route, DeviceTransport] = {}

    def connect(self, comm: Any) -> None:
        """A collective. `comm` is the communicator that was passed to `init`, or None."""
        job, membership, settings = self._job, self._job.membership, self._job.settings
        job.transport = choice.for_world(membership, settings, comm)
        # First, because a device transport may check itself against the host path.
        if job.transport == "mpi":
            self._carry(mpi_transport.connect(membership, settings, comm))
        elif job.transport == "gloo":
            self._carry(torch_group.connect(membership, settings))
        uses, is_notable = self._host_uses(), self._carrier is not None
        for route, (module, tensors) in _DEVICE_ROUTES.items():
            offer = module.offer(membership, settings)
            is_common = len(share(f"offer for {route.name}", offer)) == 1
            if is_common and not offer:
                continue
            transport = module.connect_devices(membership, settings) if is_common else None
            if transport is not None:
                self._between_devices[route] = transport
                if self._carrier is None:
                    self._carry(None)
                job.routes.add(route)
            uses.append(f"{offer.upper() if transport else 'host memory'} for {tensors}")
            is_notable = True
        if membership.rank == 0:
            size = f"{_count(membership.size, 'rank')} on {_count(len(membership.hosts), 'host')}"
            log(settings, f"{size}: {', '.join(uses)}", "WARNING" if is_notable else "INFO")

    def close(self) -> None:
        """Call it after the engine's `shutdown`."""
        if self._carrier is not None:
            self._carrier.close()

    def _carry(self, between_hosts: HostTransport | None) -> None:
        who = f"rank {self._job.membership.rank} ({self._job.membership.host})"
        self._carrier = Carrier(self._job.engine, who, between_hosts, self._between_devices)

    def _host_uses(self) -> list[str]:
        if self._job.transport == choice.SHARED_MEMORY:
            return [choice.SHARED_MEMORY]
        library = mpi.library() if self._job.transport == "mpi" else None
        title = library.name if library else choice.TITLES[self._job.transport]
        return [f"{title} between hosts", "shared memory within each"]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
