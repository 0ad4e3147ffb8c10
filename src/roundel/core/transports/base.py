"""What an engine such as MPI or NCCL must offer, to move the bytes that shared memory can't.

All methods but `close` run on one thread, the carrier, and may block if they release the GIL. All
ranks make their calls in one order, so blocking can't deadlock. An exception ends the job.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from roundel._native import DeviceBatch

Bytes = NDArray[np.uint8]


class Group(Protocol):
    """Two or more ranks. Arrays are flat and writable, may be empty, and hold a few MiB."""

    def sum(self, values: NDArray[Any]) -> None:
        """Adds int32, int64, float32 or float64 in place. All ranks must get the same bits."""

    def broadcast(self, data: Bytes, root: int) -> None:
        """`root` is an index into the group."""

    def allgather(self, data: Bytes, counts: Sequence[int]) -> None:
        """`data` has a block of `counts[i]` bytes for each rank, and this rank's is filled in."""

    def alltoall(
        self, sent: Bytes, counts: Sequence[int], received: Bytes, received_counts: Sequence[int]
    ) -> None:
        """Both arrays have one block for each rank, end to end."""


class Transport(Protocol):
    def close(self, failed: bool) -> None:
        """Frees what the transport holds, on the thread that calls `shutdown`.

        Unless the job `failed`, every rank's calls have returned. If it did, peers may be gone
        and the carrier may be stuck in a call, and neither this nor the process's exit may hang.
        """


class HostTransport(Transport, Protocol):
    """Moves host memory between hosts."""

    def group(self, ranks: tuple[int, ...]) -> Group:
        """Connects these ranks of the world, in this order. They alone call it, once."""


class DeviceTransport(Transport, Protocol):
    """Moves tensors between devices, on one host or many."""

    def run(self, batch: DeviceBatch) -> None:
        """Returns once the work is queued on the device, where later work will see its results."""
