"""Gloo, for host memory between hosts."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from roundel.core.rendezvous import Membership
from roundel.core.sharing import share
from roundel.core.transports.base import Bytes
from roundel.core.transports.torch_group._compat import Backend, abort_gloo, c10d, make_gloo
from roundel.core.transports.torch_group.relay import Contact, Notes, Relay

# Up to this many bytes from all peers together, a sum takes one round, not a ring's 2(n - 1).
_DIRECT_SUM_BYTES = 64 << 10
# How long an aborted call gets to return. One that was cut off in mid-message never does.
_ABORT_S = 0.5


class _Store(c10d.Store):  # type: ignore[misc]
    """As much of a store as Gloo uses."""

    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self._notes = notes

    def set(self, key: str, value: bytes) -> None:
        self._notes.write(key, value)

    def get(self, key: str) -> bytes:
        return self._notes.read(key)

    def wait(self, keys: Sequence[str], timeout: Any = None) -> None:
        for key in keys:
            self._notes.read(key)


class Gloo:
    """Making it is a collective over the world.

    A thread that comes back from PyTorch while the interpreter finalises aborts the process, and a
    back end's destructor waits for its calls. So `close` ends the call that is running, and then
    destroys the back ends, unless that call is stuck for good.
    """

    def __init__(self, membership: Membership) -> None:
        self._rank = membership.rank
        self._address = membership.address
        self._backends: dict[tuple[int, ...], Backend] = {}
        self._forming: Notes | None = None
        self._in_call = threading.Lock()
        self._is_closed = False
        self._relay = Relay(membership.address)
        try:
            contacts = share("gloo relays", self._relay.contact)
        except BaseException:
            self._relay.close()
            raise
        self._relays = {ranks[0]: Contact(*contact) for ranks, contact in contacts}

    def group(self, ranks: tuple[int, ...]) -> "_Group":
        with self.backend(ranks):
            return _Group(self, ranks, ranks.index(self._rank))

    @contextlib.contextmanager
    def backend(self, ranks: tuple[int, ...]) -> Iterator[Backend]:
        """Lends the back end of these ranks, which all of them form at its first use."""
        with self._in_call:
            self._check_open()
            if ranks not in self._backends:
                self._form(ranks)
            yield self._backends[ranks]

    def close(self, failed: bool) -> None:
        self._is_closed = True
        if failed:
            if notes := self._forming:
                notes.interrupt()
            for backend in list(self._backends.values()):
                abort_gloo(backend)
        self._relay.close()
        if self._in_call.acquire(timeout=_ABORT_S):
            self._backends.clear()
            self._in_call.release()

    def _form(self, ranks: tuple[int, ...]) -> None:
        with contextlib.closing(Notes(self._relays[ranks[0]], str(ranks))) as notes:
            self._forming = notes
            self._check_open()
            store = _Store(notes)  # PyTorch doesn't keep a Python store alive.
            backend = make_gloo(store, ranks.index(self._rank), len(ranks), self._address)
            self._backends[ranks] = backend
            self._check_open()
            backend.barrier().wait()  # Until then, a member may still need the notes.

    def _check_open(self) -> None:
        if self._is_closed:
            raise ConnectionError("Gloo has been closed")


class _Group:
    def __init__(self, gloo: Gloo, ranks: tuple[int, ...], index: int) -> None:
        self._gloo = gloo
        self._ranks = ranks
        self._index = index

    def sum(self, values: NDArray[Any]) -> None:
        if values.nbytes * (len(self._ranks) - 1) <= _DIRECT_SUM_BYTES:
            rows = np.empty((len(self._ranks), values.size), values.dtype)
            rows[self._index] = values
            self._gather(list(rows))
            with np.errstate(all="ignore"):
                values[:] = rows[0]
                for row in rows[1:]:
                    values += row
        else:
            # In Gloo's ring, one rank finishes each element's sum and the others copy it.
            with self._gloo.backend(self._ranks) as backend:
                backend.allreduce(torch.from_numpy(values)).wait()

    def broadcast(self, data: Bytes, root: int) -> None:
        if data.size:
            with self._gloo.backend(self._ranks) as backend:
                backend.broadcast(torch.from_numpy(data), root).wait()

    def allgather(self, data: Bytes, counts: Sequence[int]) -> None:
        edges = itertools.accumulate(counts, initial=0)
        self._gather([data[start:end] for start, end in itertools.pairwise(edges)])

    def alltoall(
        self, sent: Bytes, counts: Sequence[int], received: Bytes, received_counts: Sequence[int]
    ) -> None:
        tensors = torch.from_numpy(received), torch.from_numpy(sent)
        with self._gloo.backend(self._ranks) as backend:
            backend.alltoall_base(*tensors, list(received_counts), list(counts)).wait()

    def _gather(self, blocks: Sequence[NDArray[Any]]) -> None:
        """Gloo's own allgather wants equal blocks, and copies them twice."""
        size, own = len(blocks), [torch.from_numpy(blocks[self._index])]
        with self._gloo.backend(self._ranks) as backend:
            transfers = []
            for step in range(1, size):
                source, target = (self._index - step) % size, (self._index + step) % size
                if blocks[source].size:
                    transfers.append(backend.recv([torch.from_numpy(blocks[source])], source, 0))
                if blocks[self._index].size:
                    transfers.append(backend.send(own, target, 0))
            for transfer in transfers:
                transfer.wait()
