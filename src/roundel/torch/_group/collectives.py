"""PyTorch's collectives, from the engine's. Each starts exactly one operation in its circle.

So ranks that call different ones meet in a mismatch. A `root` is an index among the members.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from roundel.core.errors import HorovodInternalError
from roundel.core.handles import Pending
from roundel.core.operations import Kind, start
from roundel.core.reduction import Average, Max, Min, Product, Sum
from roundel.torch import _plain
from roundel.torch._collectives import (
    Call,
    Started,
    begin,
    begin_in_place,
    begin_into,
    begin_sparse,
    is_differentiable,
)
from roundel.torch._group import _compat
from roundel.torch._group.circles import Circle
from roundel.torch._group.work import Several
from roundel.torch._tensors import check_dense, write_back

# The callable completes the outputs, once the operation has succeeded.
Begun = tuple[Pending, Callable[[], object] | None]
Tensors = Sequence[Tensor]

_DONE: Begun = Several(()), None
_OPS = {
    ReduceOp.SUM: Sum,
    ReduceOp.AVG: Average,
    ReduceOp.MIN: Min,
    ReduceOp.MAX: Max,
    ReduceOp.PRODUCT: Product,
}
_BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def barrier(circle: Circle, wait: bool) -> Begun:
    return start(Kind.BARRIER, process_set=circle, wait=wait), None


def broadcast(circle: Circle, wait: bool, tensors: Tensors, root: int) -> Begun:
    call = Call(Kind.BROADCAST, None, circle, root_rank=member(circle, root))
    return begin_in_place(call, tensors, wait=wait)


def message(channel: Circle, tensor: Tensor, source: int, name: str | None) -> Begun:
    """Both ends call it. As with Gloo, their shapes may differ."""
    call = Call(Kind.BROADCAST, name, channel, root_rank=source)
    flat = _flat(tensor)
    operation, results = begin_in_place(call, [flat])
    is_copied_back = source != channel.members[channel.index] and not tensor.is_contiguous()
    return operation, (lambda: _fill([tensor], results()[0])) if is_copied_back else results


def all_reduce(circle: Circle, wait: bool, tensors: Tensors, op: Any) -> Begun:
    if len(tensors) == 1 and tensors[0].is_sparse:
        return _all_reduce_sparse(circle, tensors[0], op)
    if (own_op := _OPS.get(op.op)) is not None:
        is_short = wait and len(tensors) == 1
        if (
            is_short
            and _plain.run_in_place(Kind.ALLREDUCE, tensors[0], None, circle, own_op) is not None
        ):
            return _DONE
        call = Call(Kind.ALLREDUCE, None, circle, own_op, grouped=len(tensors) > 1)
        return begin_in_place(call, tensors, wait=wait)
    operation, results = _reduced(circle, wait, tensors, op)
    return operation, lambda: list(map(write_back, tensors, results()))


def reduce(circle: Circle, wait: bool, tensors: Tensors, op: Any, root: int) -> Begun:
    """The other ranks' tensors keep their values."""
    if member(circle, root) == circle.members[circle.index]:
        check_dense(tensors[0])
        return all_reduce(circle, wait, tensors, op)
    return _reduced(circle, wait, tensors, op)[0], None


def all_gather_single(circle: Circle, wait: bool, outputs: Tensors, inputs: Tensors) -> Begun:
    """Each input is one row, so the engine compares the ranks' sizes."""
    size = len(circle.members)
    for output, own in zip(outputs, inputs, strict=True):
        _check_share("all_gather_into_tensor", ("output", output), ("input", own), size)
    rows = [_flat(own).unsqueeze(0) for own in inputs]
    return begin_into(Call(Kind.ALLGATHER, None, circle), rows, outputs, wait=wait)


def all_gather(circle: Circle, wait: bool, lists: Sequence[Tensors], inputs: Tensors) -> Begun:
    """There is a list of outputs for each input. Those of a single input may differ in size."""
    for outputs, own in zip(lists, inputs, strict=True):
        _check_list("all_gather", circle, outputs)
        _check_share("all_gather", ("output", outputs[circle.index]), ("input", own), 1)
    if len(inputs) == 1 and not _are_equal(lists[0]):
        return all_to_all(circle, wait, lists[0], [inputs[0]] * len(circle.members))
    if not all(map(_are_equal, lists)):
        raise ValueError("all_gather_coalesced: each tensor must have one size on all ranks.")
    rows = [_flat(own).unsqueeze(0) for own in inputs]
    operation, results = begin(Call(Kind.ALLGATHER, None, circle), rows, wait=wait)
    return operation, lambda: list(map(_fill, lists, results()))


def reduce_scatter_single(
    circle: Circle, wait: bool, outputs: Tensors, inputs: Tensors, op: Any
) -> Begun:
    size = len(circle.members)
    for own, whole in zip(outputs, inputs, strict=True):
        _check_share("reduce_scatter_tensor", ("input", whole), ("output", own), size)
    tables = [_flat(whole).view(size, whole.numel() // size) for whole in inputs]
    if (own_op := _OPS.get(op.op)) in (Sum, Average):
        call = Call(Kind.REDUCESCATTER, None, circle, own_op)
        return begin_into(call, tables, outputs, wait=wait)
    operation, results = _reduced(circle, wait, tables, op)

    def deliver() -> None:
        for own, table in zip(outputs, results(), strict=True):
            _fill([own], table[circle.index])

    return operation, deliver


def reduce_scatter(circle: Circle, wait: bool, output: Tensor, inputs: Tensors, op: Any) -> Begun:
    _check_list("reduce_scatter", circle, inputs)
    index = circle.index
    _check_share("reduce_scatter", ("input", inputs[index]), ("output", output), 1)
    if _are_equal(inputs):
        return reduce_scatter_single(circle, wait, [output], [_joined(inputs)], op)
    operation, results = _reduced(circle, wait, list(map(_flat, inputs)), op)
    return operation, lambda: _fill([output], results()[index])


def all_to_all_single(
    circle: Circle, wait: bool, output: Tensor, sent: Tensor, takes: list[int], gives: list[int]
) -> Begun:
    """`takes` and `gives` count rows, and are empty for equal shares."""
    expected = _counts("output", circle, output, takes)
    counts = _counts("input", circle, sent, gives)
    _check_dtypes("all_to_all_single", output, sent)
    call = Call(Kind.ALLTOALL, None, circle)
    operation, results = begin_into(call, [_flat(sent)], [output], counts, wait=wait)
    return operation, lambda: _check_received(circle, results()[-1], expected)


def all_to_all(circle: Circle, wait: bool, outputs: Tensors, inputs: Tensors) -> Begun:
    _check_list("all_to_all", circle, outputs)
    _check_list("all_to_all", circle, inputs)
    _check_dtypes("all_to_all", outputs[0], inputs[0])
    call, counts = Call(Kind.ALLTOALL, None, circle), [each.numel() for each in inputs]
    operation, results = begin(call, [_joined(inputs)], counts, wait=wait)

    def deliver() -> None:
        values, received = results()
        _check_received(circle, received, [each.numel() for each in outputs])
        _fill(outputs, values)

    return operation, deliver


def gather(circle: Circle, wait: bool, outputs: Tensors, own: Tensor, root: int) -> Begun:
    inputs = _only_at(circle, root, own)
    return all_to_all(circle, wait, outputs or [own.new_empty(0)] * len(inputs), inputs)


def scatter(circle: Circle, wait: bool, own: Tensor, inputs: Tensors, root: int) -> Begun:
    outputs = _only_at(circle, root, own)
    return all_to_all(circle, wait, outputs, inputs or [own.new_empty(0)] * len(outputs))


def member(circle: Circle, index: int) -> int:
    """Its rank in the world."""
    if not 0 <= index < len(circle.members):
        raise ValueError(f"The group has the ranks 0 to {len(circle.members) - 1}, not {index}.")
    return circle.members[index]


def _reduced(circle: Circle, wait: bool, tensors: Tensors, op: Any) -> Started:
    """The results are new tensors."""
    for tensor in tensors:
        check_dense(tensor)
    if bitwise := _BITWISE.get(op.op):
        if any(map(is_differentiable, tensors)):
            raise ValueError(f"ReduceOp.{op.op.name} takes only integer and bool tensors.")
        rows = [tensor.unsqueeze(0) for tensor in tensors]
        operation, results = begin(Call(Kind.ALLGATHER, None, circle), rows, wait=wait)
        return operation, lambda: [functools.reduce(bitwise, each) for each in results()]
    if op.op == ReduceOp.PREMUL_SUM:  # Each rank may have a factor of its own.
        if not all(map(is_differentiable, tensors)):
            raise ValueError("ReduceOp.PREMUL_SUM takes only floating-point tensors.")
        tensors = [each.detach().clone().mul_(_factor(op)) for each in tensors]
    elif op.op not in _OPS:
        raise ValueError(f"The back end roundel has no ReduceOp.{op.op.name}.")
    return begin(Call(Kind.ALLREDUCE, None, circle, _OPS.get(op.op, Sum)), tensors, wait=wait)


def _factor(premul_sum: Any) -> Any:
    factor = _compat.factor_of(premul_sum)
    return factor.detach().reshape(()) if isinstance(factor, Tensor) else factor


def _all_reduce_sparse(circle: Circle, tensor: Tensor, op: Any) -> Begun:
    if op.op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise NotImplementedError(f"A sparse tensor is reduced with SUM or AVG, not {op.op.name}.")
    operation, results = begin_sparse(tensor, None, _OPS[op.op], circle)

    def deliver() -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(results()[0].coalesce())

    return operation, deliver


def _flat(tensor: Tensor) -> Tensor:
    """A copy unless the tensor is contiguous."""
    check_dense(tensor)
    return tensor.detach().contiguous().view(-1)


def _joined(tensors: Tensors) -> Tensor:
    filled = [_flat(each) for each in tensors if each.numel()] or [_flat(tensors[0])]
    return torch.cat(filled) if filled[1:] else filled[0]


def _fill(outputs: Tensors, values: Tensor) -> None:
    parts = values.reshape(-1).split_with_sizes([output.numel() for output in outputs])
    for output, part in zip(outputs, parts, strict=True):
        write_back(output, part.view(output.shape))


def _only_at(circle: Circle, root: int, tensor: Tensor) -> list[Tensor]:
    rank, nothing = member(circle, root), tensor.new_empty(0)
    return [tensor if each == rank else nothing for each in circle.members]


def _are_equal(tensors: Tensors) -> bool:
    return len({each.numel() for each in tensors}) == 1


def _counts(role: str, circle: Circle, tensor: Tensor, splits: list[int]) -> list[int]:
    """In elements."""
    size, rows = len(circle.members), len(tensor) if tensor.dim() else 1
    shares = list(splits) or [rows // size] * size
    if len(shares) != size or sum(shares) != rows or min(shares) < 0:
        wanted = f"as {list(splits)}" if splits else "equally"
        raise ValueError(
            f"all_to_all_single: the {role}'s {rows} rows can't be split {wanted} among {size} "
            "ranks."
        )
    return [int(share) * tensor.shape[1:].numel() for share in shares]


def _check_list(name: str, circle: Circle, tensors: Tensors) -> None:
    if len(tensors) != len(circle.members):
        raise ValueError(
            f"{name}: the list must have a tensor for each of the {len(circle.members)} ranks, "
            f"not {len(tensors)}."
        )
    for tensor in tensors:
        check_dense(tensor)
        _check_dtypes(name, tensors[0], tensor)


def _check_dtypes(name: str, first: Tensor, second: Tensor) -> None:
    if first.dtype != second.dtype:
        raise ValueError(
            f"{name}: the tensors must have one dtype, not {first.dtype} and {second.dtype}."
        )


def _check_share(name: str, whole: tuple[str, Tensor], part: tuple[str, Tensor], size: int) -> None:
    _check_dtypes(name, whole[1], part[1])
    if whole[1].numel() != size * part[1].numel():
        raise ValueError(
            f"{name}: for an {part[0]} of shape {tuple(part[1].shape)}, the {whole[0]} must have "
            f"{size * part[1].numel()} elements, but its shape is {tuple(whole[1].shape)}."
        )


def _check_received(circle: Circle, received: Tensor, expected: list[int]) -> None:
    for rank, count, room in zip(circle.members, received.tolist(), expected, strict=True):
        if count != room:
            raise HorovodInternalError(
                f"Mismatched shapes. Rank {rank} sent {count} elements, and rank "
                f"{circle.members[circle.index]} expected {room} of it. The ranks must agree on "
                "the sizes, and on the root of a gather or scatter."
            )
