"""Reducing lists of dense tensors and IndexedSlices, with compression and device placement."""

import itertools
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
    labels = [label for label in call.labels for _ in range(2)]
    with _placed_on(device):
        gathered = _collective.run(
            call._replace(kind=Kind.SPARSE_GATHER, op=Sum, labels=labels),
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
    is_sparse = [isinstance(tensor, tf.IndexedSlices) for tensor in tensors]
    if not any(is_sparse):
        return reduce_dense(call, tensors, compression, device_dense)
    is_dense = [not each for each in is_sparse]
    sparse_call = call._replace(
        name=call.name and f"{call.name}_sparse", labels=_chosen(call.labels, is_sparse)
    )
    dense_call = call._replace(labels=_chosen(call.labels, is_dense))
    sparse = iter(reduce_sparse(sparse_call, _chosen(tensors, is_sparse), device_sparse))
    dense = iter(reduce_dense(dense_call, _chosen(tensors, is_dense), compression, device_dense))
    return [next(sparse if each else dense) for each in is_sparse]


def _chosen(items: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return list(itertools.compress(items, mask))


def _placed_on(device: str) -> AbstractContextManager[Any]:
    return tf.device(device) if device else nullcontext()
