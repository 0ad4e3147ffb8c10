"""Gradient tapes that reduce what they compute."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import tensorflow as tf

from roundel.core.compression import Compressor
from roundel.core.gradients import Grouping
from roundel.core.process_set import ProcessSet, global_process_set, has_peers
from roundel.core.reduction import Average
from roundel.tensorflow import _compat
from roundel.tensorflow._reducer import Reducer
from roundel.tensorflow._taped import MarkingTape, taped
from roundel.tensorflow._variables import is_variable, key_of, label_of
from roundel.tensorflow._watch import has_changed, watch_before_update
from roundel.tensorflow.compression import Compression


class _DistributedTape(MarkingTape):
    """Mixed into the class of a tape. The two share all state but the reducer."""

    __slots__ = ("_reducer",)
    _reducer: Reducer

    def register_local_source(self, source: Any) -> None:
        """Leaves the gradient of `source` out of the reduction."""
        self._reducer.add_local(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> Any:
        """The reduced gradients: a list for a sequence, and otherwise arranged like `sources`.

        With `use_generic_names`, ranks pair them whatever name scopes their graphs have.
        """
        gradients = self._reduced(
            target, tf.nest.flatten(sources), output_gradients, use_generic_names
        )
        arranged = tf.nest.pack_sequence_as(sources, gradients)
        return list(arranged) if type(arranged) is tuple else arranged

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Like `gradient`, as (variable, gradient) pairs: the local ones, and the reduced ones."""
        sources = tf.nest.flatten(sources)
        gradients = self._reduced(target, sources, output_gradients, use_generic_names)
        pairs = list(zip(sources, gradients, strict=True))
        return (
            [pair for pair in pairs if self._reducer.is_local(pair[0])],
            [pair for pair in pairs if not self._reducer.is_local(pair[0])],
        )

    def _reduced(
        self, target: Any, sources: list[Any], output_gradients: Any, use_generic_names: bool
    ) -> list[Any]:
        local = super().gradient(target, sources, output_gradients)  # type: ignore[misc]
        name = "grad" if use_generic_names else "DistributedGradientTape"
        reducer = self._reducer
        pairs = [
            (source, gradient)
            for source, gradient in zip(sources, local, strict=True)
            if gradient is not None and is_variable(source)
        ]
        if not pairs or not has_peers(reducer.process_set):
            return reducer.reduce(local, sources, name, use_generic_names)

        variables = taped([variable for variable, _ in pairs], reducer.process_set)
        watched = [pair for pair in pairs if reducer.is_watched(pair[0])]
        # Reading a variable that gets sparse updates copies it.
        probes = [variable for variable, gradient in watched if isinstance(gradient, tf.Tensor)]
        gradients, changed = reducer.reduce_with_vote(
            local, sources, has_changed(variables.watch, probes), name, use_generic_names
        )
        variables.mark()
        weights = [variable for variable, _ in watched]
        watch_before_update(variables.watch, list(map(label_of, weights)), weights, changed)
        return gradients


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wraps a tape, before or after it records, so that `gradient` averages over the ranks."""
    if not isinstance(gradtape, tf.GradientTape):
        raise ValueError(f"gradtape must be a tf.GradientTape, not {gradtape!r}.")
    tape: Any = object.__new__(_distributed_class(gradtape.__class__))
    tape.__dict__ = gradtape.__dict__
    tape._reducer = Reducer(
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        Grouping(groups, num_groups, is_variable, key_of),
        process_set,
        scale_local_gradients,
    )
    return tape


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedGradientTape` that doesn't reduce the gradients of `local_layers`."""
    layers = [] if local_layers is None else tf.nest.flatten(local_layers)
    for layer in layers:
        if not _compat.is_keras_instance(layer, "Layer"):
            raise ValueError(
                f"local_layers must be a Keras layer or a list of them, not {layer!r}."
            )
    tape = DistributedGradientTape(
        gradtape,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        num_groups,
        groups,
        process_set,
        scale_local_gradients,
    )
    for layer in layers:
        for variable in layer.trainable_weights:
            tape.register_local_source(variable)
    return tape


@cache
def _distributed_class(base: type) -> type:
    if issubclass(base, _DistributedTape):
        return base
    return type(base.__name__, (_DistributedTape, base), {})
