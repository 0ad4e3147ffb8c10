"""Sending Python objects between ranks."""

import pickle
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from roundel.core import world
from roundel.core.buffers import allocated_arrays, describe_array
from roundel.core.errors import HorovodInternalError
from roundel.core.operations import Kind, start
from roundel.core.process_set import ProcessSet, global_process_set, id_of, ranks_of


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

    if world.require(HorovodInternalError).membership.rank == root_rank:
        data, error = _pickled(obj)
        broadcast(np.array(data.size), "size")
        if error:
            raise error
        broadcast(data, "data")
        return obj
    size = np.array(0)
    broadcast(size, "size")
    _check_sent(int(size), root_rank)
    data = np.empty(size, np.uint8)
    broadcast(data, "data")
    return pickle.loads(data.data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns every member's `obj`, in rank order."""
    data, error = _pickled(obj)
    operation = start(
        Kind.ALLGATHER,
        [describe_array(np.array([data.size], np.int64)), describe_array(data)],
        name=name or "allgather_object",
        process_set=process_set,
        wait=True,
    )
    if error:
        raise error
    sizes, gathered = allocated_arrays(operation, [np.int64, np.uint8])
    for rank, size in zip(ranks_of(id_of(process_set)), sizes, strict=True):
        _check_sent(size, rank)
    return [pickle.loads(part.data) for part in np.split(gathered, sizes.cumsum()[:-1])]


def _pickled(obj: Any) -> tuple[NDArray[np.uint8], Exception | None]:
    """A rank that fails still takes part, with no bytes, so that the others don't wait for it."""
    try:
        return np.frombuffer(cloudpickle.dumps(obj), np.uint8), None
    except Exception as error:
        return np.empty(0, np.uint8), error


def _check_sent(size: int, rank: int) -> None:
    if size == 0:
        raise HorovodInternalError(f"Rank {rank} could not pickle its object. Its error says why.")
