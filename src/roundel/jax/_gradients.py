"""What an optimizer wrapper does in each update, eagerly or compiled. Keras uses it too."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from roundel.core.compression import Compressor
from roundel.core.divergence import WeightWatch
from roundel.core.process_set import ProcessSet, id_of
from roundel.jax import _host, _lowering
from roundel.jax._ops import allreduce, is_key, is_sparse


@jax.tree_util.register_pytree_with_keys_class
class _Gradients:
    """A pytree whose keys are labels. Unlike a dict's, they may repeat, and keep their order."""

    def __init__(self, labels: Sequence[str], arrays: Sequence[Any]) -> None:
        self.labels, self.arrays = labels, arrays

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Sequence[str]]:
        keys = map(jax.tree_util.DictKey, self.labels)
        return list(zip(keys, self.arrays, strict=True)), self.labels

    @classmethod
    def tree_unflatten(cls, labels: Sequence[str], arrays: Sequence[Any]) -> "_Gradients":
        return cls(labels, arrays)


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
) -> list[Any]:
    """Reduces each group of indices as one operation, or else all at once. None passes through."""
    reduced = [
        gradient.todense() if sparse_as_dense and is_sparse(gradient) else gradient
        for gradient in gradients
    ]
    for number, group in enumerate([range(len(reduced))] if groups is None else groups):
        results = allreduce(
            _Gradients(
                [labels[index] if labels else str(index) for index in group],
                [reduced[index] for index in group],
            ),
            name=name if groups is None else f"{name}.{number}",
            compression=compression,
            op=op,
            prescale_factor=prescale_factor,
            postscale_factor=postscale_factor,
            process_set=process_set,
        )
        for index, gradient in zip(group, results.arrays, strict=True):
            reduced[index] = gradient
    return reduced


def watch_weights(watch: WeightWatch, labels: Sequence[str], weights: Sequence[Any]) -> None:
    """Counts one update, and compares the ranks' weights when that is due."""
    arrays = [each if isinstance(each, jax.Array) else jnp.asarray(each) for each in weights]
    _watch.bind(
        *(jax.random.key_data(array) if is_key(array) else array for array in arrays),
        watch=watch,
        labels=tuple(labels),
    )


def _compare(watch: WeightWatch, labels: Sequence[str], weights: Sequence[Any]) -> list[Any]:
    watch.compare(labels, [_host.describe(weight) for weight in weights])
    return []


def _watch_eagerly(*weights: Any, watch: WeightWatch, labels: Sequence[str]) -> list[Any]:
    _host.wait_for_dispatched()
    return _compare(watch, labels, weights) if watch.count_step() else []


def _attributes(*, watch: WeightWatch, labels: Sequence[str]) -> dict[str, Any]:
    return {
        "kind": "compare_weights",
        "name": watch.name,
        "process_set": id_of(watch.process_set),
        "labels": _lowering.labels_attribute(labels),
    }


def _watch_on_accelerator(*weights: Any, watch: WeightWatch, labels: Sequence[str]) -> list[Any]:
    def compare() -> list[Any]:
        return _lowering.on_host(lambda *copies: _compare(watch, labels, copies), weights, [])

    # In two calls, so that the weights leave the device only when a comparison is due.
    (due,) = _lowering.on_host(lambda: [np.bool_(watch.count_step())], [], [jax.typeof(np.True_)])
    jax.lax.cond(due, compare, list)
    return []


def _watch_under_transformation(weights: Sequence[Any], _: Any, **params: Any) -> tuple[Any, Any]:
    """Neither tangents nor a batch axis matter, and there are no results."""
    return _watch.bind(*weights, **params), []


_watch = _lowering.ordered_primitive("roundel_watch_weights", lambda *_, **params: [])
_watch.def_impl(_watch_eagerly)
_lowering.register_lowerings(_watch, _attributes, _watch_on_accelerator)
ad.primitive_jvps[_watch] = _watch_under_transformation
batching.primitive_batchers[_watch] = _watch_under_transformation
