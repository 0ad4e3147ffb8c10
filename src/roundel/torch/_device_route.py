"""Operations whose tensors stay on their device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from roundel._native import Route
from roundel.core import world
from roundel.core.buffers import Buffer
from roundel.core.operations import Kind, Operation
from roundel.core.transports import torch_group
from roundel.torch._tensors import address_of, copy_on, describe, may_overlap

if TYPE_CHECKING:
    from roundel.core.transports.torch_group.devices import Devices, Ticket


def transport() -> "Devices | None":
    job = world.current
    return torch_group.latest_devices if job and Route.TORCH in job.routes else None


def wait_for_queued() -> None:
    if devices := transport():
        devices.wait_for_queued()


def can_take(
    devices: "Devices", tensors: Sequence[Tensor], kind: Kind, op: int, is_scaled: bool
) -> bool:
    """By nothing but what the ranks must agree on anyway, so that all take the same route."""
    reduces = kind is Kind.ALLREDUCE or kind is Kind.REDUCESCATTER
    return bool(tensors) and all(
        isinstance(tensor, Tensor)
        and tensor.layout is torch.strided
        and tensor.device.type == devices.device_type
        and (not reduces or devices.can_reduce(tensor.dtype, op, is_scaled))
        for tensor in tensors
    )


def readable_on(home: torch.device, tensor: Tensor) -> Tensor:
    """The tensor itself if `home` holds its values as they are, and otherwise a copy there."""
    return tensor if address_of(tensor) and tensor.device == home else copy_on(home, tensor)


def writable_on(home: torch.device, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Like `readable_on`, with copies also for those that may share memory."""
    staged = [readable_on(home, tensor) for tensor in tensors]
    taken_until = 0
    for index in sorted(range(len(staged)), key=lambda index: staged[index].data_ptr()):
        tensor = staged[index]
        is_contiguous = tensor.is_contiguous()
        if tensor.data_ptr() < taken_until or (not is_contiguous and may_overlap(tensor)):
            staged[index] = copy_on(home, tensor)
        else:
            elements = tensor.numel() if is_contiguous else _extent(tensor)
            taken_until = tensor.data_ptr() + elements * tensor.element_size()
    return staged


def issue(
    devices: "Devices", inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple["Ticket", list[Buffer]]:
    """The buffers have the ticket for their owner, so the engine holds it until it is done."""
    sources = list(map(_alias, inputs))
    ticket = devices.issue(sources, sources if outputs is inputs else list(map(_alias, outputs)))
    return ticket, [(ticket, *describe(source)[1:]) for source in sources]


class Queued:
    """An operation is done once it is queued. Whoever sees that has the current stream wait."""

    def __init__(self, operation: Operation, devices: "Devices", ticket: "Ticket") -> None:
        self._operation = operation
        self._devices = devices
        self._ticket = ticket

    def done(self) -> bool:
        is_done = self._operation.done()
        if is_done and self._ticket.finished is not None:
            self._devices.collect(self._ticket)
        return is_done

    def wait(self) -> None:
        self._operation.wait()
        self._devices.collect(self._ticket)


def _alias(tensor: Tensor) -> Tensor:
    """The same memory, for the carrier to change without autograd's or inference mode's say."""
    if not tensor.is_inference():
        return tensor.data
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return alias.set_(tensor.untyped_storage(), *place)


def _extent(tensor: Tensor) -> int:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in axes)
