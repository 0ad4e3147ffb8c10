"""A batch of operations as collectives of one back end, queued on the current stream.

What is called, and with which sizes, depends only on the batch, so the ranks agree on it. They may
differ in their tensors' strides, in working in place, and in having joined.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from roundel._native import DeviceBatch, Kind
from roundel.core.transports.torch_group import _compat
from roundel.core.transports.torch_group.links import Link
from roundel.core.transports.torch_group.reductions import Reduction, summed_as

# A tensor this large gains less from fusion than its two copies cost.
_ALONE_BYTES = 16 << 20
# The engine limits a batch, but not one grouped operation.
_BUCKET_BYTES = 128 << 20


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: list[int]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def row_elements(self) -> int:
        return math.prod(self.shape[1:])


def move(
    link: Link, batch: DeviceBatch, inputs: list[Tensor], outputs: list[Tensor]
) -> list[Tensor]:
    """Fills `outputs` for an allreduce or a broadcast, and makes the others' on the link's device.

    A rank that has joined has no tensors.
    """
    layouts = [_Layout(getattr(torch, dtype), shape) for dtype, shape, _ in batch.outputs]
    reduction = Reduction(batch.op, batch.prescale, batch.postscale, link.size)
    if batch.kind in (Kind.ALLREDUCE, Kind.BROADCAST):
        for bucket in _buckets(layouts):
            sources = [inputs[n] for n in bucket] if inputs else []
            targets = [outputs[n] for n in bucket] if inputs else []
            if batch.kind is Kind.BROADCAST:
                _broadcast(link, batch.root, sources, targets)
            else:
                _allreduce(link, reduction, [layouts[n] for n in bucket], sources, targets)
        return outputs
    rows, results = batch.rows, []
    for n, layout in enumerate(layouts):
        own = _flat(link, inputs[n]) if inputs else _empty(link, 0, layout.dtype)
        counts = [count * layout.row_elements for count in rows[n]]
        # The result is no view, so that autograd lets it change.
        result = torch.empty(layout.shape, dtype=layout.dtype, device=link.device)
        if batch.kind is Kind.REDUCESCATTER:
            _reducescatter(link, reduction, own, counts, result.view(-1))
        elif batch.kind is Kind.ALLTOALL:
            received_counts = [count * layout.row_elements for count in rows[1]]
            _alltoall(link, own, counts, result.view(-1), received_counts)
        else:
            _allgather(link, own, counts, result.view(-1))
        results.append(result)
    return results


def _buckets(layouts: Sequence[_Layout]) -> Iterator[list[int]]:
    """The indices of the tensors that travel together."""
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, layout in enumerate(layouts):
        size = layout.elements * layout.dtype.itemsize
        if size >= _ALONE_BYTES:
            yield [index]
        elif size:
            bucket, total = filling.pop(layout.dtype, ([], 0))
            bucket.append(index)
            if total + size >= _BUCKET_BYTES:
                yield bucket
            else:
                filling[layout.dtype] = bucket, total + size
    for bucket, _ in filling.values():
        yield bucket


def _allreduce(
    link: Link,
    reduction: Reduction,
    layouts: Sequence[_Layout],
    sources: list[Tensor],
    targets: list[Tensor],
) -> None:
    dtype, count = layouts[0].dtype, sum(layout.elements for layout in layouts)
    is_widened = summed_as(dtype) != dtype
    is_direct = not is_widened and _can_work_in(link, targets)
    if is_direct:
        flat = _filled(link, targets[0], sources[0])
    else:
        padding = -count % link.size if is_widened else 0
        flat = _empty(link, count + padding, summed_as(dtype))
        if padding:
            flat[count:].zero_()
        if sources:
            _compat.copy_all(_pieces(flat, sources), sources)
    if sources:
        reduction.before(flat, dtype)
    else:
        reduction.fill_with_identity(flat)
    if is_widened:
        # Only the first half of the ring needs the 32 bits.
        share = _sum_and_scatter(link, reduction, flat).to(dtype)
        flat = _empty(link, len(flat), dtype)
        _compat.gather_equal(link.backend, _bytes(flat), _bytes(share))
    else:
        link.backend.allreduce(flat, reduction.backend_op).wait()
        reduction.after(flat)
    if targets and not is_direct:
        _compat.copy_all(targets, _pieces(flat, targets))


def _broadcast(link: Link, root: int, sources: list[Tensor], targets: list[Tensor]) -> None:
    is_root, is_direct = link.index == root, _can_work_in(link, targets)
    if is_direct:
        flat = _filled(link, targets[0], sources[0] if is_root else targets[0])
    else:
        flat = _empty(link, sum(map(Tensor.numel, sources)), sources[0].dtype)
        if is_root:
            _compat.copy_all(_pieces(flat, sources), sources)
    link.backend.broadcast(_bytes(flat), root).wait()
    if not is_direct:
        _compat.copy_all(targets, _pieces(flat, targets))


def _allgather(link: Link, own: Tensor, counts: list[int], result: Tensor) -> None:
    most = max(counts)
    if not most:
        return
    if min(counts) == most:
        _compat.gather_equal(link.backend, _bytes(result), _bytes(own))
    elif most * link.size <= max(2 * len(result), _ALONE_BYTES // own.element_size()):
        padded, blocks = _empty(link, most, own.dtype), _empty(link, most * link.size, own.dtype)
        padded[: len(own)].copy_(own)
        _compat.gather_equal(link.backend, _bytes(blocks), _bytes(padded))
        torch.cat(_heads(blocks, counts), out=result)
    else:
        # Padding would send much more than the data.
        blocks_by_root = result.split_with_sizes(counts)
        blocks_by_root[link.index].copy_(own)
        for root, block in enumerate(blocks_by_root):
            if len(block):
                link.backend.broadcast(_bytes(block), root).wait()


def _reducescatter(
    link: Link, reduction: Reduction, own: Tensor, counts: list[int], result: Tensor
) -> None:
    if not len(own):
        return
    blocks = _empty(link, max(counts) * link.size, summed_as(own.dtype))
    if len(blocks) == len(own):
        blocks.copy_(own)
    else:
        _compat.copy_all(_heads(blocks.zero_(), counts), list(own.split_with_sizes(counts)))
    reduction.before(blocks, own.dtype)
    result.copy_(_sum_and_scatter(link, reduction, blocks)[: len(result)])


def _alltoall(
    link: Link, own: Tensor, counts: list[int], result: Tensor, received_counts: list[int]
) -> None:
    sizes = [[n * own.element_size() for n in each] for each in (received_counts, counts)]
    link.backend.alltoall_base(_bytes(result), _bytes(own[: sum(counts)]), *sizes).wait()


def _sum_and_scatter(link: Link, reduction: Reduction, blocks: Tensor) -> Tensor:
    share = _empty(link, len(blocks) // link.size, blocks.dtype)
    _compat.sum_and_scatter_equal(link.backend, share, blocks)
    reduction.after(share)
    return share


def _can_work_in(link: Link, targets: Sequence[Tensor]) -> bool:
    return len(targets) == 1 and targets[0].is_contiguous() and targets[0].device == link.device


def _filled(link: Link, target: Tensor, source: Tensor) -> Tensor:
    return _flat(link, target if source is target else target.copy_(source))


def _flat(link: Link, tensor: Tensor) -> Tensor:
    """A view if one will do."""
    return tensor.to(link.device).contiguous().view(-1)


def _empty(link: Link, count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, dtype=dtype, device=link.device)


def _bytes(flat: Tensor) -> Tensor:
    """Every back end can move these. A lone element may have any stride, which `view` refuses."""
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _pieces(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive views with the shapes of `tensors`."""
    counts = [tensor.numel() for tensor in tensors]
    pieces = flat[: sum(counts)].split_with_sizes(counts)
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def _heads(blocks: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """The first `counts[i]` elements of each of so many equal blocks."""
    return [block[:n] for block, n in zip(blocks.view(len(counts), -1), counts, strict=True)]
