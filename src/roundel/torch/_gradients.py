"""What Keras's optimizers need of this binding."""

from collections.abc import Sequence

from torch import Tensor

from roundel.core.compression import Compressor
from roundel.core.divergence import WeightWatch
from roundel.core.operations import Kind
from roundel.core.process_set import ProcessSet
from roundel.core.reduction import check_sparse
from roundel.torch._collectives import Call, begin_sparse, finish
from roundel.torch._compat import outside_graphs, uncompiled
from roundel.torch._dispatch import run_compressed
from roundel.torch._tensors import describe, readable


def reduce_gradients(
    gradients: Sequence[Tensor | None],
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
) -> list[Tensor | None]:
    """Reduces each group of indices as one operation. None passes through."""
    reduced = list(gradients)
    dense: dict[int, Tensor] = {}
    for index, gradient in enumerate(gradients):
        if gradient is None:
            continue
        if gradient.is_sparse and not sparse_as_dense:
            check_sparse(op, prescale_factor, postscale_factor)
            started = outside_graphs(begin_sparse, gradient, f"{name}.{index}", op, process_set)
            (reduced[index],) = outside_graphs(finish, started)
        else:
            dense[index] = gradient.to_dense() if gradient.is_sparse else gradient
    for number, group in enumerate([list(dense)] if groups is None else groups):
        indices = [index for index in group if index in dense]
        if not indices:
            continue
        scaling = op, prescale_factor, postscale_factor
        named = [labels[index] for index in indices] if labels else []
        call = Call(
            Kind.ALLREDUCE, f"{name}.{number}", process_set, *scaling, grouped=True, labels=named
        )
        results = run_compressed(call, [dense[index] for index in indices], compression)
        for index, result in zip(indices, results, strict=True):
            reduced[index] = result
    return reduced


@uncompiled
def watch_weights(watch: WeightWatch, labels: Sequence[str], weights: Sequence[Tensor]) -> None:
    """Counts one update of the weights, and compares them across ranks when that is due."""
    if watch.count_step():
        compare_weights(watch, labels, weights)


def compare_weights(watch: WeightWatch, labels: Sequence[str], weights: Sequence[Tensor]) -> None:
    watch.compare(labels, [describe(readable(weight.detach().to_dense())) for weight in weights])
