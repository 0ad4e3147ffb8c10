"""Sending Python objects between ranks."""

import pickle
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from roundel.core import world
from roundel.core.buffers import describe_array
from roundel.core.errors import HorovodInternalError
from roundel.core.operations import Kind, start
from roundel.core.process_set import ProcessSet, global_process_set


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's `obj` on every rank. What the other ranks pass is ignored."""
    name = name or "broadcast_object"

    def broadcast(array: NDArray[Any], part: str) -> None:
        buffers = [describe_array(array)]
        start(
            Kind.BROADCAST,
            buffers,
            buffers,
            name=f"{name}.{part}",
            root_rank=root_rank,
            process_set=process_set,
            wait=True,
        )

    is_root = world.require(HorovodInternalError).membership.rank == root_rank
    data = _pickled(obj) if is_root else np.empty(0, np.uint8)
    size = np.array(data.size)
    broadcast(size, "size")
    if not is_root:
        data = np.empty(size, np.uint8)
    broadcast(data, "data")
    return obj if is_root else pickle.loads(data.data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns every member's `obj`, in rank order."""
    data = _pickled(obj)
    operation = start(
        Kind.ALLGATHER,
        [describe_array(np.array([data.size], np.int64)), describe_array(data)],
        name=name or "allgather_object",
        process_set=process_set,
        wait=True,
    )
    (sizes, _), (gathered, _) = operation.allocated()
    ends = sizes.view(np.int64).cumsum()
    return [pickle.loads(part.data) for part in np.split(gathered, ends[:-1])]


def _pickled(obj: Any) -> NDArray[np.uint8]:
    return np.frombuffer(cloudpickle.dumps(obj), np.uint8)
