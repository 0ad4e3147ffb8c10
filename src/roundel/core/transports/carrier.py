"""The thread that takes the engine's mail to the transports."""

import threading
from collections.abc import Mapping

from roundel._native import DeviceBatch, Engine, Kind, Parcel, Route
from roundel.core.transports.base import DeviceTransport, Group, HostTransport

# A transport usually fails because a peer has died, and the engine is about to say which.
_BETTER_REASON_S = 0.5
# After a failure, the thread may be stuck in a call for good.
_LAST_CALL_S = 1.0


class Carrier:
    """Runs from its making until `close`. `who` is this rank, as in "rank 3 (node07)"."""

    def __init__(
        self,
        engine: Engine,
        who: str,
        between_hosts: HostTransport | None,
        between_devices: Mapping[Route, DeviceTransport],
    ) -> None:
        self._engine = engine
        self._who = who
        self._between_hosts = between_hosts
        self._between_devices = between_devices
        self._groups: dict[tuple[int, ...], Group] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._carry, name="roundel-carrier", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Call it after the engine's `shutdown`. It closes the transports."""
        failed = self._engine.failure() is not None
        self._closing.set()
        if not failed:
            self._thread.join()
        for transport in (*self._between_devices.values(), self._between_hosts):
            if transport is not None:
                transport.close(failed)
        self._thread.join(_LAST_CALL_S)
        self._groups.clear()

    def _carry(self) -> None:
        while (mail := self._engine.take_mail()) is not None:
            try:
                if isinstance(mail, DeviceBatch):
                    self._between_devices[mail.route].run(mail)
                else:
                    self._deliver(mail)
            except Exception as error:
                self._closing.wait(_BETTER_REASON_S)
                self._engine.fail(f"the transport failed on {self._who}: {error!r}")
                return
            mail.finish()

    def _deliver(self, parcel: Parcel) -> None:
        assert self._between_hosts is not None
        ranks = tuple(parcel.ranks)
        if ranks not in self._groups:
            self._groups[ranks] = self._between_hosts.group(ranks)
        group = self._groups[ranks]
        if parcel.kind is Kind.ALLREDUCE:
            group.sum(parcel.data.view(parcel.dtype))
        elif parcel.kind is Kind.BROADCAST:
            group.broadcast(parcel.data, parcel.root)
        elif parcel.kind is Kind.ALLGATHER:
            group.allgather(parcel.data, parcel.counts)
        else:
            group.alltoall(parcel.data, parcel.counts, parcel.received, parcel.received_counts)
