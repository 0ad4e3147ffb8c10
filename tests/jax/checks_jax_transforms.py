"""Every operation under every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_cases import (
    CASES,
    RANK,
    RANKS,
    ROOT,
    SIZE,
    all_close,
    close,
    everything,
    inputs,
    per_rank,
    results,
)

import roundel.jax as rd


def stacked(function, axis=0):
    return jax.tree.map(lambda *xs: np.stack(xs, axis), function(0), function(1))


def scanned(arrays):
    return jax.lax.scan(lambda _, each: (None, everything(each)), None, arrays)[1]


def branched(arrays):
    zeros = jax.tree.map(np.zeros_like, results())
    return jax.lax.cond(arrays["allreduce"].sum() < 1e9, everything, lambda _: zeros, arrays)


def half_square(function):
    """The gradient that enters each operation is then its own result."""
    return lambda arrays: sum(jnp.sum(each**2) for each in function(arrays).values()) / 2


def gradients(seed=0):
    return {
        name: case.gradient(case.result(case.inputs(seed)))[RANK] for name, case in CASES.items()
    }


def check_eager():
    all_close(everything(inputs()), results())


def check_jit():
    all_close(jax.jit(everything)(inputs()), results())


def check_vmap():
    all_close(jax.vmap(everything)(stacked(inputs)), stacked(results))
    all_close(jax.jit(jax.vmap(everything, 2))(stacked(inputs, 2)), stacked(results))


def check_vmap_over_part_of_a_tree():
    def gather(x):
        return rd.allgather({"mapped": x, "fixed": np.int32(RANK)})

    gathered = jax.vmap(gather)(jnp.array([0, 10]) + RANK)
    close(gathered["mapped"], [list(RANKS), [10 + rank for rank in RANKS]])
    close(gathered["fixed"], [list(RANKS)] * 2)


def check_scan():
    all_close(scanned(stacked(inputs)), stacked(results))


def check_cond():
    all_close(jax.jit(branched)(inputs()), results())


def check_while_loop_that_the_ranks_end_together():
    def more(count):
        return rd.allreduce(count < 3 + RANK, op=rd.Max)

    assert jax.lax.while_loop(more, lambda count: count + 1, 0) == 3 + SIZE - 1


def check_grad():
    all_close(jax.grad(half_square(everything))(inputs()), gradients())


def check_jit_of_grad_of_jit():
    all_close(jax.jit(jax.grad(half_square(jax.jit(everything))))(inputs()), gradients())


def check_vmap_of_grad():
    function = jax.jit(jax.vmap(jax.grad(half_square(everything))))
    all_close(function(stacked(inputs)), stacked(gradients))


def check_grad_of_scan():
    all_close(jax.jit(jax.grad(half_square(scanned)))(stacked(inputs)), stacked(gradients))


def check_grad_of_cond():
    all_close(jax.jit(jax.grad(half_square(branched)))(inputs()), gradients())


def check_grad_of_checkpoint():
    all_close(jax.jit(jax.grad(jax.checkpoint(half_square(everything))))(inputs()), gradients())


def check_inside_custom_vjp():
    @jax.custom_vjp
    def function(x):
        return rd.allreduce(x)

    function.defvjp(lambda x: (function(x), None), lambda _, g: (rd.allreduce(g, op=rd.Sum),))
    value, gradient = jax.jit(jax.value_and_grad(function))(float(RANK))
    assert (value, gradient) == ((SIZE - 1) / 2, SIZE)


def check_jvp():
    values, tangents = jax.jit(lambda x, t: jax.jvp(everything, [x], [t]))(inputs(0), inputs(1))
    all_close(values, results(0))
    all_close(tangents, results(1))


def check_forward_over_reverse():
    # The gradient is linear in the inputs, so its derivative is the gradient at the tangent.
    gradient = jax.grad(half_square(everything))
    product = jax.jit(lambda x, t: jax.jvp(gradient, [x], [t])[1])
    all_close(product(inputs(0), inputs(1)), gradients(1))


def check_reverse_over_reverse():
    def cube(x):
        return rd.allreduce(x) ** 3

    def from_root(x):
        return rd.broadcast(x, ROOT) ** 2

    close(jax.grad(jax.grad(cube))(RANK + 1.0), 6 * (SIZE + 1) / 2)
    close(jax.jit(jax.grad(jax.grad(from_root)))(1.0), 2 / SIZE * (RANK == ROOT))


def check_a_rank_that_ignores_a_result_still_takes_part_in_its_gradient():
    def loss(x):
        shared = rd.allreduce(x, op=rd.Sum)
        return 5 * shared if RANK == 0 else 0 * x

    for function in jax.grad(loss), jax.jit(jax.grad(loss)), jax.grad(jax.jit(loss)):
        assert function(1.0) == 5


def check_gradient_of_a_tree_with_integers_and_constants():
    def loss(x):
        tree = rd.allreduce({"x": x, "count": 4, "constant": 2.0}, op=rd.Sum)
        return tree["x"] * tree["count"] + tree["constant"]

    assert jax.grad(loss)(1.0) == jax.jit(jax.grad(loss))(1.0) == 4 * SIZE * SIZE


def check_other_reductions_have_a_gradient_and_refuse_forward_mode():
    def largest(x):
        return rd.allreduce(x, op=rd.Max) * (RANK + 1)

    assert jax.grad(largest)(1.0) == jax.jit(jax.grad(largest))(1.0) == SIZE
    for function in jax.jacfwd(largest), jax.jit(jax.jacfwd(largest)):
        with pytest.raises(NotImplementedError, match="Average or op=Sum"):
            function(1.0)


def check_gradient_of_ragged_allgather():
    # On three ranks, the first has the mean row count and can't tell that the parts differ.
    rows = [1, 0, 2][:SIZE]
    incoming = per_rank([(sum(rows), 2)] * SIZE)
    _, backward = jax.vjp(rd.allgather, jnp.ones((rows[RANK], 2)))
    expected = np.split(sum(incoming) / SIZE, np.cumsum(rows))[RANK]
    close(backward(incoming[RANK])[0], expected)
    close(jax.jit(backward)(incoming[RANK])[0], expected)


def check_gradient_of_alltoall_with_splits():
    splits = [RANK + member for member in RANKS]
    result, backward = jax.vjp(lambda x: rd.alltoall(x, splits)[0], jnp.ones(sum(splits) + 1))
    incoming = jnp.full_like(result, RANK + 1)
    expected = [*np.repeat(np.arange(SIZE) + 1, splits), 0]
    close(backward(incoming)[0], expected)
    close(jax.jit(backward)(incoming)[0], expected)


def check_adasum_treats_each_member_of_a_batch_alone():
    def adasum(x):
        return rd.allreduce(x, op=rd.Adasum)

    batch = np.stack([np.eye(SIZE)[RANK], np.ones(SIZE)])
    if SIZE & (SIZE - 1):
        with pytest.raises(NotImplementedError, match="Adasum"):
            jax.jit(adasum)(batch)
    else:
        # Orthogonal inputs add, and equal ones stay.
        close(jax.vmap(adasum)(batch), np.ones((2, SIZE)))
