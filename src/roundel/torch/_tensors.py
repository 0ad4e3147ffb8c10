"""Tensors as the engine's buffers. What the engine can't address goes through a host copy."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from roundel._native import Memory
from roundel.core.buffers import Buffer, dtype_code


@cache
def _code(dtype: torch.dtype) -> int:
    return dtype_code(str(dtype).removeprefix("torch."))


def describe(host: Tensor) -> Buffer:
    strides = None if host.is_contiguous() else host.stride()
    return host, _code(host.dtype), host.data_ptr(), host.shape, strides


def plain_buffer(tensor: Tensor) -> Buffer | None:
    """The description of a contiguous tensor that needs no copy, or None."""
    is_dense = isinstance(tensor, Tensor) and tensor.layout is torch.strided
    if is_dense and tensor.is_contiguous() and (address := _host_address(tensor)):
        return tensor, _code(tensor.dtype), address, tensor.shape, None
    return None


def check_dense(tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"Expected a torch.Tensor, not a {type(tensor).__name__}.")
    if tensor.layout is not torch.strided:
        raise ValueError(
            f"Expected a dense tensor, not one with the layout {tensor.layout}. "
            "Use sparse_allreduce_async, or convert it with to_dense()."
        )


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if its values lie in host memory, and otherwise a copy there."""
    check_dense(tensor)
    return tensor if _host_address(tensor) else host_copy(tensor)


def writable(tensor: Tensor) -> Tensor:
    """Like `readable`. If the answer is a copy, `write_back` returns its values to the tensor."""
    host = readable(tensor)
    return host if host.is_contiguous() or not may_overlap(host) else host_copy(host)


def host_copy(tensor: Tensor) -> Tensor:
    return copy_on("cpu", tensor)


def copy_on(device: torch.device | str, tensor: Tensor) -> Tensor:
    _code(tensor.dtype)
    if _is_freed(tensor):  # PyTorch's copy would crash.
        raise ValueError("The tensor has no memory: its storage was resized to 0, as FSDP does.")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor.detach())


def write_back(tensor: Tensor, copy: Tensor) -> None:
    distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    with torch.inference_mode(tensor.is_inference()):
        tensor.data[distinct].copy_(copy[distinct])
    if may_overlap(tensor):
        stored = copy_on(copy.device, tensor)
        if not ((stored == copy) | (stored.isnan() & copy.isnan())).all():
            raise ValueError(
                "The result doesn't fit in place: elements of this tensor share memory, and the "
                "other ranks gave them different values. Use the out-of-place operation."
            )


def beside(tensor: Tensor, host: Tensor) -> Tensor:
    """The values of `host`, on the device of `tensor`."""
    return host if tensor.is_cpu else tensor.new_empty(host.shape, dtype=host.dtype).copy_(host)


def adopt(memory: Memory, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor over memory that the engine allocated. Not a view, so autograd lets it change."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory, dtype=dtype)
    return flat if len(shape) == 1 else flat.resize_(shape)


def _host_address(tensor: Tensor) -> int:
    return address_of(tensor) if tensor.is_cpu else 0


def address_of(tensor: Tensor) -> int:
    """0 if no memory holds the values as they are."""
    address = 0 if tensor.is_conj() or tensor.is_neg() else tensor.data_ptr()
    # A view of a freed storage has its offset for an address.
    return address if address > tensor.storage_offset() * tensor.element_size() else 0


def _is_freed(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and (tensor.is_cpu or tensor.is_cuda)
    return is_plain and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def may_overlap(tensor: Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False
