"""Gloo, for host memory between hosts."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from roundel.core.rendezvous import Membership
from roundel.core.settings import Settings
from roundel.core.transports.base import Bytes
from roundel.core.transports.torch_group import _compat
from roundel.core.transports.torch_group.links import Link, Links
from roundel.core.transports.torch_group.relay import Notes

# Up to this many bytes from all peers together, a sum takes one round, not a ring's 2(n - 1).
_DIRECT_SUM_BYTES = 64 << 10


class _Store(_compat.c10d.Store):  # type: ignore[misc]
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


def form_gloo(notes: Notes, index: int, size: int, address: str) -> Link:
    store = _Store(notes)  # PyTorch doesn't keep a Python store alive.
    backend = _compat.make_gloo(store, index, size, address)
    return Link(backend, torch.device("cpu"), index, size)


class Gloo:
    """Making it is a collective over the world."""

    def __init__(self, membership: Membership, settings: Settings) -> None:
        def form(notes: Notes, ranks: tuple[int, ...]) -> Link:
            return form_gloo(notes, ranks.index(membership.rank), len(ranks), membership.address)

        self._rank = membership.rank
        self._links = Links("gloo", membership, settings, form)

    def group(self, ranks: tuple[int, ...]) -> "_Group":
        return _Group(self._links, ranks, ranks.index(self._rank))

    def close(self, failed: bool) -> None:
        self._links.close(failed)


class _Group:
    def __init__(self, links: Links, ranks: tuple[int, ...], index: int) -> None:
        self._links = links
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
            with self._links.use(self._ranks) as link:
                link.backend.allreduce(torch.from_numpy(values)).wait()

    def broadcast(self, data: Bytes, root: int) -> None:
        if data.size:
            with self._links.use(self._ranks) as link:
                link.backend.broadcast(torch.from_numpy(data), root).wait()

    def allgather(self, data: Bytes, counts: Sequence[int]) -> None:
        edges = itertools.accumulate(counts, initial=0)
        self._gather([data[start:end] for start, end in itertools.pairwise(edges)])

    def alltoall(
        self, sent: Bytes, counts: Sequence[int], received: Bytes, received_counts: Sequence[int]
    ) -> None:
        tensors = torch.from_numpy(received), torch.from_numpy(sent)
        with self._links.use(self._ranks) as link:
            link.backend.alltoall_base(*tensors, list(received_counts), list(counts)).wait()

    def _gather(self, blocks: Sequence[NDArray[Any]]) -> None:
        """Gloo's own allgather wants equal blocks, and copies them twice."""
        size, own = len(blocks), [torch.from_numpy(blocks[self._index])]
        with self._links.use(self._ranks) as link:
            backend, transfers = link.backend, []
            for step in range(1, size):
                source, target = (self._index - step) % size, (self._index + step) % size
                if blocks[source].size:
                    transfers.append(backend.recv([torch.from_numpy(blocks[source])], source, 0))
                if blocks[self._index].size:
                    transfers.append(backend.send(own, target, 0))
            for transfer in transfers:
                transfer.wait()
