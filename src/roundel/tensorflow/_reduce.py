"""Reducing lists of dense tensors and IndexedSlices, with compression and device placement."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from roundel.core.compression import Compressor, NoneCompressor
from roundel.core.operations import Kind
from roundel.core.reduction import Average, Sum, check_sparse
from roundel.tensorflow import _collective
from roundel.tensorflow._call import Call


def reduce_dense(
    call: Call, tensors: Sequence[Any], compression: Compressor, device: str = ""
) -> list[Any]:
    with _placed_on(device):
        if compression is NoneCompressor:
            return _collective.run(call, tensors)
        compressed = [compression.compress(tf.convert_to_tensor(tensor)) for tensor in tensors]
        results = _collective.run(call, [tensor for tensor, _ in compressed])
        return [
            compression.decompress(result, ctx)
            for result, (_, ctx) in zip(results, compressed, strict=True)
        ]


def reduce_sparse(call: Call, slices: Sequence[Any], device: str = "") -> list[Any]:
    """Gathers the rows of all ranks, unmerged."""
    check_sparse(call.op, call.prescale_factor, call.postscale_factor)
    with _placed_on(device):
        gathered = _collective.run(
            call._replace(kind=Kind.SPARSE_GATHER, op=Sum),
            [part for each in slices for part in (each.indices, each.values)],
        )
        return [
            tf.IndexedSlices(
                values / _collective.set_size(call.process_set_id, values.dtype)
                if call.op == Average
                else values,
                indices,
                each.dense_shape,
            )
            for each, indices, values in zip(slices, gathered[::2], gathered[1::2], strict=True)
        ]


def reduce_mixed(
    call: Call,
    tensors: Sequence[Any],
    compression: Compressor,
    device_dense: str = "",
    device_sparse: str = "",
) -> list[Any]:
    """One operation for the dense tensors and one for the IndexedSlices."""
    slices = [tensor for tensor in tensors if isinstance(tensor, tf.IndexedSlices)]
    if not slices:
        return reduce_dense(call, tensors, compression, device_dense)
    sparse_call = call._replace(name=call.name and f"{call.name}_sparse")
    sparse = iter(reduce_sparse(sparse_call, slices, device_sparse))
    others = [tensor for tensor in tensors if not isinstance(tensor, tf.IndexedSlices)]
    dense = iter(reduce_dense(call, others, compression, device_dense))
    return [next(sparse if isinstance(tensor, tf.IndexedSlices) else dense) for tensor in tensors]


def _placed_on(device: str) -> AbstractContextManager[Any]:
    return tf.device(device) if device else nullcontext()
