"""The optimizer's arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax_cases import RANK, RANKS, SIZE, close

import roundel.jax as rd
from roundel.jax._gradients import reduce_gradients


def update_once(gradients, inner=None, **options):
    optimizer = rd.DistributedOptimizer(inner or optax.identity(), **options)
    return optimizer.update(gradients, optimizer.init(gradients))[0]


def check_predivide():
    # Without the earlier division, the sum would not fit.
    close(update_once(np.float32(3e38), gradient_predivide_factor=4), 3e38)


def check_accumulation_communicates_only_on_update_steps():
    optimizer = rd.DistributedOptimizer(optax.identity(), backward_passes_per_step=3, op=rd.Sum)
    for update in optimizer.update, jax.jit(optimizer.update):
        state = optimizer.init(jnp.zeros((), jnp.bfloat16))
        for first in np.inf, 1.0:
            # The ranks take turns, so any exchange here would never end.
            for rank in RANKS:
                for gradient in [first, 2.0] * (rank == RANK):
                    nothing, state = update(np.float32(gradient), state)
                    assert nothing == 0
                rd.barrier()
            total, state = update(np.float32(RANK), state)
            assert total == SIZE * (first + 2) + sum(RANKS)


def check_accumulation_in_scan():
    optimizer = rd.DistributedOptimizer(optax.sgd(1.0), backward_passes_per_step=2)

    def step(state, gradient):
        return optimizer.update(gradient, state)[::-1]

    _, updates = jax.lax.scan(step, optimizer.init(0.0), np.arange(4.0) + RANK)
    close(updates, [0, -SIZE, 0, -SIZE - 4])


def check_compression():
    assert update_once(np.float32(1 + 2**-12), compression=rd.Compression.fp16) == 1


def check_state_is_that_of_the_wrapped_optimizer():
    wrapped = rd.DistributedOptimizer(optax.adam(0.1)).init({"weights": np.ones(2)})
    assert jax.tree.structure(wrapped) == jax.tree.structure(
        optax.adam(0.1).init({"weights": np.ones(2)})
    )


def check_extra_arguments_reach_the_wrapped_optimizer():
    inner = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda gradients, state, params, *, factor: (gradients * factor, state)
    )
    close(rd.DistributedOptimizer(inner).update(2.0 * RANK, (), factor=3)[0], 3 * (SIZE - 1))


def check_all_ranks_skip_a_step_that_overflows_on_one():
    gradient = np.float32(np.inf if RANK == 1 else 1)
    assert update_once(gradient, optax.apply_if_finite(optax.sgd(1.0), 5)) == 0


def check_derivative_and_batch_of_an_update():
    def step(rate, weight):
        optimizer = rd.DistributedOptimizer(optax.sgd(rate))
        return weight + optimizer.update(weight * (RANK + 1), optimizer.init(weight), weight)[0]

    slopes = jax.jit(jax.vmap(jax.grad(step, 1), (None, 0)))(0.1, jnp.ones(2))
    close(slopes, [1 - 0.1 * (RANK + 1)] * 2)


def check_process_set():
    members = list(RANKS)[1:]
    others = rd.add_process_set(members)
    close(update_once(float(RANK), process_set=others) + np.zeros(()), RANK and np.mean(members))
    rd.remove_process_set(others)


def check_adasum_combines_the_updates():
    gradients = np.eye(SIZE, dtype=np.float32)[RANK] * 5
    if SIZE == 3:
        with pytest.raises(NotImplementedError, match="Adasum"):
            update_once(gradients, op=rd.Adasum)
    else:
        close(update_once(gradients, optax.clip_by_global_norm(1.0), op=rd.Adasum), np.ones(SIZE))


def check_reduce_gradients_for_keras():
    for groups in None, [[2, 1], [0]]:
        reduced = reduce_gradients(
            [np.float32(RANK), None, np.ones(2, np.float32)],
            name="keras",
            op=rd.Sum,
            prescale_factor=2.0,
            postscale_factor=1.0,
            compression=rd.Compression.none,
            process_set=rd.global_process_set,
            groups=groups,
            sparse_as_dense=False,
        )
        assert reduced[0] == 2 * sum(RANKS)
        assert reduced[1] is None
        close(reduced[2], [2 * SIZE] * 2)


def check_bad_arguments():
    for message, optimizer, options in [
        ("optax transformation", optax.adam, {}),
        ("backward_passes_per_step", optax.adam(0.1), {"backward_passes_per_step": 0}),
        ("op=Average", optax.adam(0.1), {"op": rd.Sum, "gradient_predivide_factor": 2}),
        ("op must be", optax.adam(0.1), {"op": "mean"}),
    ]:
        with pytest.raises(ValueError, match=message):
            rd.DistributedOptimizer(optimizer, **options)
