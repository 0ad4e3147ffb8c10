"""Ranks whose programs differ, calls from Python beside JAX's queue, and failures."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_cases import RANK, RANKS, SIZE, all_close, close, everything, inputs, results

import roundel.jax as rd
import roundel.numpy

MEAN_RANK = (SIZE - 1) / 2


@jax.jit
def heavy_step(x):
    """JAX runs only cheap programs on the caller's thread, so this one goes to its queue."""
    return rd.allreduce(x @ jnp.eye(128) + RANK)


def check_independent_operations_keep_their_order_in_programs_that_differ():
    @jax.jit
    def program(x):
        means = []
        for n in range(12):
            operand = jnp.float32(100 * n + RANK)
            # Each rank has other operands ready late.
            if (n + RANK) % 3 == 0:
                operand += (x @ (x + n)).sum()
            means.append(rd.allreduce(operand))
        return means[:: -1 if RANK else 1]

    for _ in range(20):
        means = np.array(program(jnp.zeros((96, 96))))[:: -1 if RANK else 1]
        close(means, 100 * np.arange(12) + MEAN_RANK)


def check_one_rank_compiles_and_the_others_dont():
    all_close((jax.jit(everything) if RANK == 0 else everything)(inputs()), results())


def check_unused_repeated_and_loop_invariant_operations_all_run():
    def program(x):
        rd.allreduce(x)
        rd.allreduce(x)
        rd.barrier()
        jax.lax.fori_loop(0, 3, lambda _, carry: (rd.allreduce(x), carry)[1], 0)

    if RANK == 0:
        jax.jit(program)(0.0)
    else:
        assert rd.allreduce(float(RANK)) == rd.allreduce(float(RANK)) == MEAN_RANK
        rd.barrier()
        assert [rd.allreduce(float(RANK)) for _ in range(3)] == [MEAN_RANK] * 3
    assert rd.allreduce(7.0) == 7


def check_calls_from_python_beside_dispatched_programs():
    x = jnp.zeros((128, 128))
    for n in range(10):
        x = heavy_step(heavy_step(x))
        if n % SIZE == RANK:
            x.block_until_ready()
        close(roundel.numpy.allreduce(np.array([n + RANK + 0.0])), [n + MEAN_RANK])
        assert rd.broadcast_object(n + RANK) == n
        x = heavy_step(x)
        close(rd.allreduce(jnp.full((128, 128), -1.0 - RANK)), np.full((128, 128), -1 - MEAN_RANK))
    close(x, np.full((128, 128), 30 * MEAN_RANK))


def check_join_comes_after_dispatched_programs():
    zeros = jnp.zeros((128, 128))
    if RANK:
        time.sleep(0.1)
    means = [heavy_step(zeros + 1) for _ in range(3 + RANK)]
    assert rd.join() in RANKS
    for step, mean in enumerate(means):
        close(mean[0, 0], sum(1 + rank for rank in RANKS if step < 3 + rank) / SIZE)


def check_a_mismatch_is_reported_and_the_job_goes_on():
    with pytest.raises(rd.HorovodInternalError, match=r"bias.*\(1,\).*\(2,\)"):
        rd.allreduce(jnp.ones(RANK + 1), name="bias")
    for size in 1, 128:
        ragged = jax.jit(lambda x: rd.allgather(x @ jnp.eye(x.shape[1]), name="rows"))
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"rows.*must send the same shape"):
            ragged(jnp.ones((size + RANK, size))).block_until_ready()
        rd.barrier()
        close(heavy_step(jnp.zeros((128, 128)))[0, 0], MEAN_RANK)


def check_a_mismatch_names_the_leaf():
    tree = {"a": None, "dense": [jnp.ones(SIZE), {"bias": jnp.ones((SIZE, RANK + 1))}]}
    for operation in rd.allreduce, rd.alltoall, lambda tree: rd.broadcast_parameters(tree, 0):
        with pytest.raises(rd.HorovodInternalError, match='shapes in "dense/1/bias"'):
            operation(tree)
    with pytest.raises(jax.errors.JaxRuntimeError, match='shapes in "dense/1/bias"'):
        jax.block_until_ready(jax.jit(rd.allreduce)(tree))
    rd.barrier()


def check_a_failure_in_the_queue_is_a_warning_even_if_nobody_reads_the_result():
    failing = jax.jit(lambda x: rd.broadcast(x @ x, SIZE))
    failing(heavy_step(jnp.zeros((128, 128))))
    with pytest.warns(RuntimeWarning, match="the root must be"):
        rd.barrier()


def check_a_program_compiled_for_another_process_set_fails():
    first = rd.add_process_set([0])
    gather = jax.jit(lambda x: rd.allgather(x, process_set=first))
    if RANK == 0:
        close(gather(1.0), [1])
    rd.remove_process_set(first)
    if RANK == 0:
        with pytest.raises(jax.errors.JaxRuntimeError, match="no such process set"):
            gather(1.0).block_until_ready()
