"""Starting operations on tensors, outside autograd and the compiler."""

from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from roundel._native import Route
from roundel.core.buffers import Buffer
from roundel.core.errors import HorovodInternalError
from roundel.core.handles import Pending
from roundel.core.operations import Kind, Operation, start, start_one
from roundel.core.process_set import ProcessSet, global_process_set, size_of
from roundel.core.reduction import Average, Sum, check_sparse
from roundel.torch import _compat, _device_route
from roundel.torch._tensors import (
    adopt,
    beside,
    describe,
    host_copy,
    plain_buffer,
    readable,
    writable,
    write_back,
)

if TYPE_CHECKING:
    from roundel.core.transports.torch_group.devices import Devices

Splits = Tensor | Sequence[int] | None
# The callable gives the results, once the operation has succeeded.
Started = tuple[Pending, Callable[[], list[Tensor]]]


class Call(NamedTuple):
    """What an operation does to its tensors."""

    kind: Kind
    name: str | None = None
    process_set: ProcessSet = global_process_set
    op: int = Sum
    prescale_factor: float = 1.0
    postscale_factor: float = 1.0
    root_rank: int = 0
    grouped: bool = False
    labels: Sequence[str] = ()  # What a mismatch calls each tensor.
    sends_weights: bool = False

    @property
    def is_scaled(self) -> bool:
        return self.prescale_factor != 1 or self.postscale_factor != 1


def begin(
    call: Call, tensors: Sequence[Tensor], splits: Splits = None, *, wait: bool = False
) -> Started:
    """The results are new tensors. For an alltoall, the last of them is the received splits."""
    if devices := _devices_for(call, tensors):
        return _begin_on_device(devices, call, tensors, splits, wait)
    if splits is None and (source := _lone_buffer(call, tensors, wait)):
        return _begin_one(call, source, wait)
    hosts = [readable(tensor) for tensor in tensors]
    outputs = _outputs_like(call, hosts)
    operation = _submit(
        call, tensors, _buffers(hosts, wait), _buffers(outputs, wait), _rows_to_send(splits), wait
    )

    def results() -> list[Tensor]:
        filled = outputs or [
            adopt(memory, shape, tensor.dtype)
            for (memory, shape), tensor in zip(operation.allocated(), tensors, strict=True)
        ]
        return list(map(beside, tensors, filled)) + _received_splits(call, operation, splits)

    return operation, results


def begin_in_place(call: Call, tensors: Sequence[Tensor], *, wait: bool = False) -> Started:
    """An allreduce or a broadcast whose results are `tensors` themselves.

    Autograd isn't told of the change: Horovod's scripts do this between forward and backward.
    """
    operation: Pending
    if devices := _devices_for(call, tensors):
        staged = _device_route.writable_on(devices.home(tensors[0].device), tensors)
        ticket, buffers = _device_route.issue(devices, staged, staged)
        submitted = _submit(call, tensors, buffers, (), None, wait, ticket.token)
        operation = _device_route.Queued(submitted, devices, ticket)
        if wait:
            operation.wait()
    elif buffer := _lone_buffer(call, tensors, wait):
        return _submit_one(call, buffer, buffer, wait), [tensors[0]].copy
    else:
        staged = list(map(writable, tensors))
        if call.grouped and call.kind is Kind.ALLREDUCE:
            staged = _without_repeats(staged)
        buffers = _buffers(staged, wait)
        operation = _submit(call, tensors, buffers, buffers, None, wait)

    def results() -> list[Tensor]:
        for index, tensor in enumerate(tensors):
            if staged[index] is not tensor:
                write_back(tensor, staged[index])
        return list(tensors)

    return operation, results


def begin_into(
    call: Call,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    splits: Splits = None,
    wait: bool = False,
) -> Started:
    """Like `begin`, but the results are `outputs`. These need only the right number of elements.

    The rank's own part of an allgather's output may be its input, and the reverse in a
    reducescatter. Autograd isn't told of the change.
    """
    targets = [_target(output if wait else output.detach()) for output in outputs]
    if None in targets or _devices_for(call, inputs):
        operation, results = begin(call, inputs, splits, wait=wait)
        return operation, lambda: _copied_into(outputs, results())
    sources = _buffers([readable(tensor) for tensor in inputs], wait)
    buffers = cast(list[Buffer], targets)
    submitted = _submit(call, inputs, sources, buffers, _rows_to_send(splits), wait)
    return submitted, lambda: [*outputs, *_received_splits(call, submitted, splits)]


def _target(output: Tensor) -> Buffer | None:
    """An empty tensor may have no address, as do the shares of a tensor with few elements."""
    return describe(output) if output.is_cpu and not output.numel() else plain_buffer(output)


def _copied_into(outputs: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
    for output, result in zip(outputs, results, strict=False):
        if output.numel() != result.numel():
            raise HorovodInternalError(
                f"The result has the shape {tuple(result.shape)}, and doesn't fit the output's "
                f"{tuple(output.shape)}."
            )
        write_back(output, result.reshape(output.shape))
    return [*outputs, *results[len(outputs) :]]


def begin_sparse(tensor: Tensor, name: str | None, op: int, process_set: ProcessSet) -> Started:
    """Reduces a COO tensor by gathering every rank's entries. The one result is uncoalesced."""
    if not isinstance(tensor, Tensor) or not tensor.is_sparse:
        raise ValueError(
            "Expected a sparse COO tensor. Use allreduce, or convert with to_sparse()."
        )
    check_sparse(op)
    indices, values = _compat.sparse_parts(tensor.detach())
    # This part has no rows. It makes the engine compare the ranks' dense shapes.
    outline = values.new_empty((0, *tensor.shape))
    operation, parts = begin(
        Call(Kind.SPARSE_GATHER, name, process_set), [indices.t(), values, outline]
    )
    size = size_of(process_set)

    def results() -> list[Tensor]:
        all_indices, all_values, _ = parts()
        if op == Average:
            all_values.div_(size, rounding_mode=None if is_differentiable(values) else "trunc")
        return [_sparse_tensor(all_indices.t().contiguous(), all_values, tensor.shape)]

    return operation, results


def empty_sparse_like(tensor: Tensor, sparse_axes: int) -> Tensor:
    indices = tensor.new_empty((sparse_axes, 0), dtype=torch.int64)
    return _sparse_tensor(indices, tensor.new_empty((0, *tensor.shape[sparse_axes:])), tensor.shape)


def finish(started: Started) -> list[Tensor]:
    operation, results = started
    operation.wait()
    return results()


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _lone_buffer(call: Call, tensors: Sequence[Tensor], wait: bool) -> Buffer | None:
    """Most calls are for one plain tensor, with no options. They take a shorter way."""
    if len(tensors) != 1 or call.is_scaled or call.grouped or call.sends_weights:
        return None
    buffer = None if call.labels else plain_buffer(tensors[0])
    return buffer if wait or buffer is None else (tensors[0].detach(), *buffer[1:])


def _begin_one(call: Call, source: Buffer, wait: bool) -> Started:
    tensor = source[0]
    if outputs := _outputs_like(call, [tensor]):
        return _submit_one(call, source, describe(outputs[0]), wait), outputs.copy
    operation = _submit_one(call, source, (), wait)

    def results() -> list[Tensor]:
        ((memory, shape),) = operation.allocated()
        return [adopt(memory, shape, tensor.dtype), *_received_splits(call, operation, None)]

    return operation, results


def _submit_one(call: Call, source: Buffer, target: Buffer, wait: bool) -> Operation:
    kind, name, process_set, op = call[:4]
    return start_one(kind, source, target, name, process_set, op, call.root_rank, wait)


def _devices_for(call: Call, tensors: Sequence[Tensor]) -> "Devices | None":
    devices = _device_route.transport()
    if devices is None:
        return None
    is_taken = _device_route.can_take(devices, tensors, call.kind, call.op, call.is_scaled)
    return devices if is_taken else None


def _begin_on_device(
    devices: "Devices", call: Call, tensors: Sequence[Tensor], splits: Splits, wait: bool
) -> Started:
    home = devices.home(tensors[0].device)
    inputs = [_device_route.readable_on(home, tensor) for tensor in tensors]
    outputs = _outputs_like(call, inputs)
    ticket, buffers = _device_route.issue(devices, inputs, outputs)
    operation = _submit(call, tensors, buffers, (), _rows_to_send(splits), wait, ticket.token)
    queued = _device_route.Queued(operation, devices, ticket)
    if wait:
        queued.wait()

    def results() -> list[Tensor]:
        filled = zip(outputs or ticket.outputs, tensors, strict=True)
        delivered = [output.to(tensor.device) for output, tensor in filled]
        return delivered + _received_splits(call, operation, splits)

    return queued, results


def _outputs_like(call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    """None for the kinds whose results' shapes depend on the other ranks."""
    keeps_shapes = call.kind is Kind.ALLREDUCE or call.kind is Kind.BROADCAST
    return [torch.empty_like(tensor) for tensor in inputs] if keeps_shapes else []


def _received_splits(call: Call, operation: Operation, splits: Splits) -> list[Tensor]:
    if call.kind is not Kind.ALLTOALL:
        return []
    received = torch.frombuffer(array("i", operation.received_splits), dtype=torch.int32)
    return [beside(splits, received) if isinstance(splits, Tensor) else received]


def _sparse_tensor(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, tuple(shape), check_invariants=False)


def _buffers(hosts: Sequence[Tensor], wait: bool) -> list[Buffer]:
    # An alias keeps the memory alive even if the script assigns `tensor.data` in the meantime.
    return list(map(describe, hosts if wait else map(Tensor.detach, hosts)))


def _without_repeats(hosts: Sequence[Tensor]) -> list[Tensor]:
    """Memory that a group lists twice must not be reduced twice."""
    first = {host.data_ptr(): index for index, host in reversed(list(enumerate(hosts)))}
    return [
        host if first[host.data_ptr()] == index else host_copy(host)
        for index, host in enumerate(hosts)
    ]


def _rows_to_send(splits: Splits) -> Sequence[int] | None:
    if isinstance(splits, Tensor):
        if splits.dtype != torch.int32 or splits.dim() != 1:
            raise ValueError(
                f"alltoall: splits must be a list or a 1-D int32 tensor, not a {splits.dim()}-D "
                f"tensor of {splits.dtype}."
            )
        return readable(splits).tolist()
    if isinstance(splits, list | tuple):
        # Such as `[rows / size] * size`.
        return [int(n) if isinstance(n, float) and n.is_integer() else n for n in splits]
    return splits


def _submit(
    call: Call,
    tensors: Sequence[Tensor],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    splits: Sequence[int] | None,
    wait: bool,
    token: int = 0,
) -> Operation:
    kind, name, process_set, op, prescale, postscale, root, grouped, labels, sends_weights = call
    on_device = False
    for tensor in tensors:
        on_device |= not tensor.is_cpu
    return start(
        kind,
        inputs,
        outputs,
        name=name,
        process_set=process_set,
        op=op,
        prescale_factor=prescale,
        postscale_factor=postscale,
        root_rank=root,
        numbers=splits,
        grouped=grouped,
        on_device=on_device,
        route=Route.TORCH if token else Route.HOST,
        token=token,
        sends_weights=sends_weights,
        labels=labels,
        wait=wait,
    )
