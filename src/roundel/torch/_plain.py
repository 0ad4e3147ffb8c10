"""The short way for one contiguous tensor in host memory, which the engine reads by itself.

Each function gives None, having done nothing, if the call needs the general way. So it always does
on an old PyTorch. The two ways make the same operation, so ranks needn't take the same one.
"""

import torch
from torch import Tensor

from roundel._native import Kind, Operation, Tensors
from roundel.core import world
from roundel.core.process_set import ProcessSet, id_of
from roundel.core.reduction import Sum
from roundel.torch._compat import is_compiling

# Looking one up in the enum takes a twentieth of a small allreduce.
ALLREDUCE, BROADCAST = Kind.ALLREDUCE, Kind.BROADCAST

_TYPES = Tensor, torch.nn.Parameter
_TENSORS = Tensors(_TYPES)


def run_in_place(
    kind: Kind,
    tensor: Tensor,
    name: str | None,
    process_set: ProcessSet,
    op: int = Sum,
    root_rank: int = 0,
) -> Tensor | None:
    if is_compiling() or not (job := world.current):
        return None
    return job.engine.run_tensor(
        _TENSORS, kind, name, id_of(process_set), tensor, tensor, op, root_rank
    )


def run(
    kind: Kind,
    tensor: Tensor,
    name: str | None,
    process_set: ProcessSet,
    op: int = Sum,
    root_rank: int = 0,
) -> Tensor | None:
    if is_compiling() or not (job := world.current) or type(tensor) not in _TYPES:
        return None
    if tensor.requires_grad and torch.is_grad_enabled():
        return None
    output = None
    if kind is ALLREDUCE or kind is BROADCAST:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            return None
        output = torch.empty_like(tensor)
    return job.engine.run_tensor(
        _TENSORS, kind, name, id_of(process_set), tensor, output, op, root_rank
    )


def start_allreduce_in_place(
    tensor: Tensor, name: str | None, process_set: ProcessSet, op: int
) -> Operation | None:
    if is_compiling() or not (job := world.current) or type(tensor) not in _TYPES:
        return None
    # An alias keeps the memory alive even if the script assigns `tensor.data` in the meantime.
    alias = tensor.detach()
    return job.engine.start_tensor(_TENSORS, ALLREDUCE, name, id_of(process_set), alias, op)
