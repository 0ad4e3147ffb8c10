"""The forms of an operation (blocking, in place, asynchronous), run eagerly or compiled."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from roundel.core import handles
from roundel.core.compression import Compressor
from roundel.torch import _autograd, _compiled, _plain
from roundel.torch._collectives import Call, Splits, begin, begin_in_place
from roundel.torch._compat import is_compiling, outside_graphs
from roundel.torch.compression import Compression


class _Finished:
    """The handle of an operation in a compiled graph, where it runs to its end at once."""

    def __init__(self, result: Any) -> None:
        self.result = result


def members(tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        raise ValueError(f"A group must be a list of tensors, not a {type(tensors).__name__}.")
    return list(tensors)


def run(call: Call, tensors: Sequence[Tensor], splits: Splits = None) -> list[Tensor]:
    if is_compiling():
        return _compiled.run(call, tensors, splits)
    return outside_graphs(_autograd.run, call, tensors, splits)


def run_compressed(call: Call, tensors: Sequence[Tensor], compression: Compressor) -> list[Tensor]:
    if compression is Compression.none:
        return run(call, tensors)
    compressed = [compression.compress(tensor) for tensor in tensors]
    results = run(call, [tensor for tensor, _ in compressed])
    return [compression.decompress(results[n], ctx) for n, (_, ctx) in enumerate(compressed)]


def run_in_place(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    if is_compiling():
        return _compiled.run_in_place(call, tensors)
    return begin_in_place(call, tensors, wait=True)[1]()


def submit(
    call: Call,
    tensors: Sequence[Tensor],
    pack: Callable[[list[Tensor]], Any],
    splits: Splits = None,
    *,
    in_place: bool = False,
) -> int:
    """A handle, for which `synchronize` will return `pack(results)`."""
    if is_compiling():
        with torch.no_grad():
            finished = run_in_place(call, tensors) if in_place else run(call, tensors, splits)
        return cast(int, _Finished(pack(finished)))
    operation, results = begin_in_place(call, tensors) if in_place else begin(call, tensors, splits)
    return handles.make_handle(operation, lambda: pack(results()))


def submit_allreduce_in_place(call: Call, tensor: Tensor) -> int:
    if not call.is_scaled and (
        operation := _plain.start_allreduce_in_place(tensor, call.name, call.process_set, call.op)
    ):
        return handles.make_handle(operation, _itself, tensor)
    return submit(call, [tensor], first, in_place=True)


def first(results: list[Tensor]) -> Tensor:
    return results[0]


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def poll(handle: int) -> bool:
    """Whether `synchronize` would return without waiting."""
    return isinstance(handle, _Finished) or outside_graphs(handles.poll, handle)


def synchronize(handle: int) -> Any:
    """Waits for an asynchronous operation and returns its result. A spent handle gives None."""
    if isinstance(handle, _Finished):
        result, handle.result = handle.result, None
        return result
    return outside_graphs(handles.synchronize, handle)
