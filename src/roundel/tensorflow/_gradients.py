"""Reducing gradients, for the tape, the v1 optimizer and `roundel.keras`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.core.compression import Compressor
from roundel.core.operations import Kind
from roundel.core.process_set import ProcessSet, has_peers, id_of
from roundel.core.reduction import Adasum, check_adasum
from roundel.tensorflow import _compat
from roundel.tensorflow._call import Call
from roundel.tensorflow._reduce import reduce_mixed
from roundel.tensorflow._taped import consume_reduced
from roundel.tensorflow._watch import watch_weights

__all__ = ["consume_reduced", "reduce_gradients", "watch_weights"]


def reduce_gradients(
    gradients: Sequence[Any],
    *,
    name: str,
    op: int,
    prescale_factor: float,
    postscale_factor: float,
    compression: Compressor,
    process_set: ProcessSet,
    groups: list[list[int]] | None,
    sparse_as_dense: bool,
    labels: Sequence[str] = (),
    device_dense: str = "",
    device_sparse: str = "",
    ignore_name_scope: bool = False,
) -> list[Any]:
    """Runs one operation per group of indices, or one for all. None passes through.

    `labels`, one per gradient, are what an error calls them.
    """
    results = list(gradients)
    if not has_peers(process_set):
        return results
    if op == Adasum:
        check_adasum(process_set)
    # XLA can't gather a number of rows that only the other ranks know.
    if sparse_as_dense or _compat.tracing_for_xla():
        results = [None if each is None else tf.convert_to_tensor(each) for each in results]
    scale = prescale_factor, postscale_factor
    call = Call(Kind.ALLREDUCE, id_of(process_set), name, ignore_name_scope, op, *scale)
    for number, group in enumerate([list(range(len(results)))] if groups is None else groups):
        present = [index for index in group if results[index] is not None]
        reduced = reduce_mixed(
            call._replace(
                name=name if groups is None else f"{name}_{number}",
                labels=[labels[index] for index in present] if labels else (),
            ),
            [results[index] for index in present],
            compression,
            device_dense,
            device_sparse,
        )
        for index, gradient in zip(present, reduced, strict=True):
            results[index] = gradient
    return results
