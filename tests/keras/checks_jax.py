"""Loops of one's own on the JAX back end."""

import jax
from keras_support import RANK, SIZE, assert_close, keras, tensor, variable

import roundel.keras as hvd


def check_stateless_apply_under_jit():
    for passes in (1, 2):
        weights = [variable([0])]
        optimizer = hvd.DistributedOptimizer(
            keras.optimizers.SGD(1.0), op=hvd.Sum, backward_passes_per_step=passes
        )
        optimizer.build(weights)
        weights, state = [weights[0].value], [each.value for each in optimizer.variables]
        step = jax.jit(optimizer.stateless_apply)
        for _ in range(5):
            weights, state = step(state, [tensor([RANK + 1])], weights)
        assert_close(weights, [-(5 // passes * passes) * SIZE * (SIZE + 1) / 2])
