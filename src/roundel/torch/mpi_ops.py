"""The collective operations on tensors.

A trailing `_` means in place, and `_async` returns a handle for `synchronize`. The blocking,
out-of-place forms are differentiable. Operations pair up across ranks by `name`, and unnamed ones
in sequence. A `grouped_` form handles a list of tensors as one operation.
"""

from collections.abc import Callable, Sequence
from functools import cache

from torch import Tensor

from roundel.core import basics, operations
from roundel.core.basics import *  # noqa: F403
from roundel.core.compression import Compressor
from roundel.core.operations import Kind
from roundel.core.process_set import ProcessSet, global_process_set
from roundel.core.reduction import Average, Sum, resolve_op
from roundel.torch import _compiled, _device_route, _plain
from roundel.torch._collectives import Call, Splits, begin_sparse, finish
from roundel.torch._compat import is_compiling, outside_graphs
from roundel.torch._dispatch import (
    first,
    members,
    poll,
    run,
    run_compressed,
    run_in_place,
    submit,
    submit_allreduce_in_place,
    synchronize,
)
from roundel.torch._shard_exchange import refuse_join
from roundel.torch.compression import Compression

__all__ = [
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
    "synchronize",
]
__all__ += basics.__all__


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Reduces the ranks' tensors element by element, with Average unless `op` says otherwise."""
    op = resolve_op(average, op)
    if prescale_factor == 1 == postscale_factor and compression is Compression.none:
        result = _plain.run(_plain.ALLREDUCE, tensor, name, process_set, op)
        if result is not None:
            return result
    call = Call(Kind.ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor)
    return run_compressed(call, [tensor], compression)[0]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`allreduce` in place."""
    op = resolve_op(average, op)
    is_scaled = not prescale_factor == 1 == postscale_factor
    if is_scaled or _plain.run_in_place(_plain.ALLREDUCE, tensor, name, process_set, op) is None:
        call = Call(Kind.ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor)
        run_in_place(call, [tensor])
    return tensor


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `allreduce`."""
    op = resolve_op(average, op)
    call = Call(Kind.ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor)
    return submit(call, [tensor], first)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `allreduce_`."""
    op = resolve_op(average, op)
    call = Call(Kind.ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor)
    return submit_allreduce_in_place(call, tensor)


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce` of several tensors."""
    op = resolve_op(average, op)
    call = Call(
        Kind.ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor, grouped=True
    )
    return run_compressed(call, members(tensors), compression)


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`grouped_allreduce` in place."""
    op = resolve_op(average, op)
    call = Call(
        Kind.ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor, grouped=True
    )
    return run_in_place(call, members(tensors))


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `grouped_allreduce`."""
    op = resolve_op(average, op)
    call = Call(
        Kind.ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor, grouped=True
    )
    return submit(call, members(tensors), list)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `grouped_allreduce_`."""
    op = resolve_op(average, op)
    call = Call(
        Kind.ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor, grouped=True
    )
    return submit(call, members(tensors), list, in_place=True)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts reducing a sparse COO tensor. Call the answer to wait for the uncoalesced result."""
    started = outside_graphs(begin_sparse, tensor, name, op, process_set)
    return cache(lambda: outside_graphs(finish, started)[0])


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenates the ranks' tensors on axis 0, where their sizes may differ."""
    if (result := _plain.run(Kind.ALLGATHER, tensor, name, process_set)) is not None:
        return result
    return run(Call(Kind.ALLGATHER, name, process_set), [tensor])[0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts `allgather`."""
    call = Call(Kind.ALLGATHER, name, process_set)
    return submit(call, [tensor], first)


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    """`allgather` of several tensors."""
    call = Call(Kind.ALLGATHER, name, process_set, grouped=True)
    return run(call, members(tensors))


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts `grouped_allgather`."""
    call = Call(Kind.ALLGATHER, name, process_set, grouped=True)
    return submit(call, members(tensors), list)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the root's tensor. `root_rank` counts in the world, also within a process set."""
    result = _plain.run(_plain.BROADCAST, tensor, name, process_set, Sum, root_rank)
    if result is not None:
        return result
    return run(Call(Kind.BROADCAST, name, process_set, root_rank=root_rank), [tensor])[0]


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`broadcast` in place."""
    if _plain.run_in_place(_plain.BROADCAST, tensor, name, process_set, Sum, root_rank) is None:
        run_in_place(Call(Kind.BROADCAST, name, process_set, root_rank=root_rank), [tensor])
    return tensor


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast`."""
    call = Call(Kind.BROADCAST, name, process_set, root_rank=root_rank)
    return submit(call, [tensor], first)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast_`."""
    call = Call(Kind.BROADCAST, name, process_set, root_rank=root_rank)
    return submit(call, [tensor], first, in_place=True)


def alltoall(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends `splits[j]` consecutive rows to member j, or equal shares.

    Returns the rows received, and with `splits` also how many came from each member.
    """
    if (
        splits is None
        and (result := _plain.run(Kind.ALLTOALL, tensor, name, process_set)) is not None
    ):
        return result
    output, received_splits = run(Call(Kind.ALLTOALL, name, process_set), [tensor], splits)
    return output if splits is None else (output, received_splits)


def alltoall_async(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `alltoall`. The result is always the pair."""
    return submit(Call(Kind.ALLTOALL, name, process_set), [tensor], tuple, splits)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduces the ranks' tensors with Average or Sum, and returns this rank's share of the rows."""
    if prescale_factor == 1 == postscale_factor and compression is Compression.none:
        result = _plain.run(Kind.REDUCESCATTER, tensor, name, process_set, op)
        if result is not None:
            return result
    call = Call(Kind.REDUCESCATTER, name, process_set, op, prescale_factor, postscale_factor)
    return run_compressed(call, [tensor], compression)[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts `reducescatter`."""
    call = Call(Kind.REDUCESCATTER, name, process_set, op, prescale_factor, postscale_factor)
    return submit(call, [tensor], first)


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` of several tensors."""
    call = Call(
        Kind.REDUCESCATTER, name, process_set, op, prescale_factor, postscale_factor, grouped=True
    )
    return run_compressed(call, members(tensors), compression)


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts `grouped_reducescatter`."""
    call = Call(
        Kind.REDUCESCATTER, name, process_set, op, prescale_factor, postscale_factor, grouped=True
    )
    return submit(call, members(tensors), list)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until every member of the set has called it."""
    if is_compiling():
        _compiled.barrier(process_set)
    else:
        operations.barrier(process_set)


def join(device: int = -1) -> int:
    """Says that this rank has run out of data, and waits until all have. Returns the last to join.

    `device` is the index of this rank's GPU. It matters only if the rank has exchanged no tensor
    yet, and the default is the current one.
    """
    return outside_graphs(_join, device)


def _join(device: int) -> int:
    refuse_join()
    if devices := _device_route.transport():
        devices.expect_join(device)
    return operations.join()
