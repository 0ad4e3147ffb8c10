"""The options that the tape and the v1 optimizer share, and what they do to gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from roundel.core.compression import Compressor, NoneCompressor
from roundel.core.gradients import Grouping, predivide_factors
from roundel.core.operations import Kind
from roundel.core.process_set import ProcessSet, id_of
from roundel.core.reduction import checked_op
from roundel.tensorflow._call import Call
from roundel.tensorflow._collective import run, set_size
from roundel.tensorflow._gradients import reduce_gradients
from roundel.tensorflow._variables import is_variable, key_of, label_of


@dataclass
class Reducer:
    device_dense: str
    device_sparse: str
    compression: Compressor
    sparse_as_dense: bool
    op: int
    gradient_predivide_factor: float
    grouping: Grouping
    process_set: ProcessSet
    scale_local_gradients: bool
    _local: dict[int, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._scale = predivide_factors(checked_op(self.op), self.gradient_predivide_factor)

    def add_local(self, variable: Any) -> None:
        self._local[key_of(variable)] = variable

    def is_local(self, variable: Any) -> bool:
        return key_of(variable) in self._local

    def is_watched(self, source: Any) -> bool:
        """Whether it is a weight that all ranks should agree on."""
        return is_variable(source) and source.trainable and not self.is_local(source)

    def reduce(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        name: str,
        ignore_name_scope: bool = False,
    ) -> list[Any]:
        pairs = list(zip(gradients, variables, strict=True))
        reduced = reduce_gradients(
            [None if self.is_local(variable) else gradient for gradient, variable in pairs],
            name=name,
            op=self.op,
            prescale_factor=self._scale[0],
            postscale_factor=self._scale[1],
            compression=self.compression,
            process_set=self.process_set,
            groups=self.grouping.split(variables) if self.grouping.chosen else None,
            sparse_as_dense=self.sparse_as_dense,
            labels=[
                label_of(each) if is_variable(each) else f"source {number}"
                for number, each in enumerate(variables)
            ],
            device_dense=self.device_dense,
            device_sparse=self.device_sparse,
            ignore_name_scope=ignore_name_scope,
        )
        return [
            self._scale_local(gradient) if self.is_local(variable) else result
            for (gradient, variable), result in zip(pairs, reduced, strict=True)
        ]

    def reduce_with_vote(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        vote: Any,
        name: str,
        ignore_name_scope: bool,
    ) -> tuple[list[Any], Any]:
        """Also reduces a float32 or None: at no cost, unless the gradients get special handling."""
        if self.compression is NoneCompressor and not self.grouping.chosen:
            *reduced, vote = self.reduce(
                [*gradients, vote], [*variables, None], name, ignore_name_scope
            )
            return reduced, vote
        if vote is not None:
            call = Call(Kind.ALLREDUCE, id_of(self.process_set), f"{name}_vote", ignore_name_scope)
            [vote] = run(call, [vote])
        return self.reduce(gradients, variables, name, ignore_name_scope), vote

    def _scale_local(self, gradient: Any) -> Any:
        if gradient is None or not self.scale_local_gradients:
            return gradient
        size = set_size(id_of(self.process_set), gradient.dtype)
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(gradient.values / size, gradient.indices, gradient.dense_shape)
        return gradient / size
