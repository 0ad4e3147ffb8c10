"""The hooks in the optimizers of Keras 2.15 and tf-keras, new and `legacy`.

Gradients are reduced at the first of three points that they pass: `compute_gradients` and its kin,
so that a script can clip them itself; `aggregate_gradients`, which a LossScaleOptimizer calls
before it looks for an overflow; and `apply_gradients`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from roundel.keras import _backends, _compat
from roundel.keras._backends.tensorflow import in_v1_graph
from roundel.keras._wrappers import Distributed, DistributedScaler

Pairs = list[tuple[Any, Any]]


class Keras2Optimizer(Distributed):
    _applying = False

    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> Pairs:
        return self._compute_gradients(loss, var_list, tape=tape)

    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> Pairs:
        if _compat.is_legacy(self):
            pairs = super()._compute_gradients(loss, var_list, grad_loss=grad_loss, tape=tape)
        else:
            pairs = super().compute_gradients(_weighted(loss, grad_loss, tape), var_list, tape)
        return self._reduce_early(pairs)

    def get_gradients(self, loss: Any, params: Any) -> list[Any]:
        params = tf.nest.flatten(params)
        differentiate = super().get_gradients if _compat.is_legacy(self) else tf.gradients
        pairs = list(zip(differentiate(loss, params), params, strict=True))
        return [gradient for gradient, _ in self._reduce_early(pairs)]

    def aggregate_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        pairs = list(grads_and_vars) if self._applying else self._reduce_unmarked(grads_and_vars)
        if _compat.is_legacy(self):
            return super()._aggregate_gradients(pairs)
        return super().aggregate_gradients(pairs)

    _aggregate_gradients = aggregate_gradients

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], *args: Any, **kwargs: Any
    ) -> Any:
        apply = super().apply_gradients
        pairs = list(grads_and_vars)
        if all(gradient is None for gradient, _ in pairs):
            return apply(pairs, *args, **kwargs)  # Keras says what is wrong.
        variables = [variable for _, variable in pairs]
        if self._asks_for_aggregation(*args, **kwargs):
            pairs = self._reduce_unmarked(pairs)
        else:
            self._drop_marks(variables)
        if self._agg_helper or in_v1_graph():
            # Keras would do this inside a branch, or too late for the session.
            wanted = [v for g, v in pairs if g is not None or not _compat.is_legacy(self)]
            with tf.init_scope():
                _compat.build(self, wanted)

        def update() -> None:
            self._applying = True
            try:
                apply(pairs, *args, **kwargs)
            finally:
                self._applying = False

        def step() -> list[Any]:
            self._exchange.step(update, lambda: self.iterations.assign_add(1), variables)
            return [tf.identity(self.iterations)]

        done = _in_program_order(step, after=[gradient for gradient, _ in pairs])
        returns_op = _compat.is_legacy(self) and not tf.executing_eagerly()
        return tf.group(done) if returns_op else done[0]

    def _asks_for_aggregation(self, name: Any = None, flag: Any = None, **kwargs: Any) -> bool:
        """Both kinds of optimizer have a flag by which a caller says that it has done this."""
        if flag is not None:
            return bool(flag) == _compat.is_legacy(self)
        skip = kwargs.get("skip_gradients_aggregation", False)
        return not skip and kwargs.get("experimental_aggregate_gradients", True)

    def _drop_marks(self, variables: Sequence[Any]) -> None:
        for variable in variables:
            self._exchange.consume_mark(variable)
        self._exchange.consume_tape_marks(variables)

    def _reduce_early(self, pairs: Pairs) -> Pairs:
        if self._agg_helper and _compat.is_under_loss_scaling(self):
            return pairs  # They are still scaled, and the scale may change between passes.
        pairs = self._reduce(pairs)
        self._exchange.mark_reduced([variable for _, variable in pairs])
        return pairs

    def _reduce_unmarked(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Pairs:
        pairs = dict(enumerate(grads_and_vars))
        pending = [n for n, (_, var) in pairs.items() if not self._exchange.consume_mark(var)]
        pairs.update(zip(pending, self._reduce([pairs[n] for n in pending]), strict=True))
        return list(pairs.values())

    def _reduce(self, pairs: Pairs) -> Pairs:
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if all(gradient is None for gradient in gradients):
            return pairs
        scaled = _compat.is_under_loss_scaling(self)
        if scaled:
            gradients = self._spread_local_overflow(gradients, variables)
        if not (accumulator := self._agg_helper):
            return list(zip(self._exchange.reduce(gradients, variables), variables, strict=True))
        accumulator.build(variables)

        def accumulate() -> list[Any]:
            sums = self._exchange.reduce(gradients, variables)
            if not scaled:
                return sums
            # An overflow in one rank's own sum must not lower its scale alone.
            due = accumulator.is_due()
            return [None if s is None else tf.where(due, s, tf.zeros_like(s)) for s in sums]

        return list(zip(_in_program_order(accumulate), variables, strict=True))

    def _spread_local_overflow(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        """Spoils a shared gradient when a local one overflows, so that all ranks skip the step."""
        backend = _backends.of(_compat.keras_of(self))
        local = self._exchange.are_local(variables)
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        own = [gradients[index] for index in present if local[index]]
        shared = next((index for index in present if not local[index]), None)
        if not own or shared is None:
            return gradients
        values = [gradient.values if backend.is_sparse(gradient) else gradient for gradient in own]
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(value)) for value in values])
        spoiled = backend.divide(gradients[shared], tf.cast(finite, gradients[shared].dtype))
        return [*gradients[:shared], spoiled, *gradients[shared + 1 :]]


class Keras2Scaler(DistributedScaler):
    _inner_mixin = Keras2Optimizer


def _weighted(loss: Any, weight: Any, tape: Any) -> Any:
    """The loss whose gradient is that of `loss` with `grad_loss=weight`."""
    if weight is None or (tape is None and not callable(loss)):
        return loss
    if callable(loss):
        return lambda: loss() * weight
    with tape:
        return loss * weight


def _in_program_order(function: Callable[[], list[Any]], after: Sequence[Any] = ()) -> list[Any]:
    """A v1 graph orders and keeps side effects only inside a function."""
    if not in_v1_graph():
        return function()
    tensors = [each for each in tf.nest.flatten(after, expand_composites=True) if each is not None]
    with tf.control_dependencies(tensors):
        return list(tf.function(function, autograph=False)())
