"""What `roundel run --check` adds."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax_cases import RANK

import roundel.jax as rd

SAME = {"first": jnp.ones(2), "second": jnp.ones(3)}
DRIFTED = {**SAME, "second": jnp.full(3, RANK + 1.0)}


def stepper(compile):
    optimizer = rd.DistributedOptimizer(optax.sgd(0.1))
    update = compile(optimizer.update)
    return lambda params: jax.block_until_ready(update(SAME, optimizer.init(SAME), params))


def check_eager_divergence_is_an_error():
    step = stepper(lambda function: function)
    for _ in range(5):
        step(SAME)
    with pytest.raises(rd.HorovodInternalError, match=r"params\['second'\]"):
        step(DRIFTED)


def check_compiled_divergence_is_an_error():
    step = stepper(jax.jit)
    for _ in range(5):
        step(SAME)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"params\['second'\]"):
        step(DRIFTED)


def check_a_broadcast_after_the_first_step_is_in_time():
    step = stepper(jax.jit)
    step(DRIFTED)
    params = rd.broadcast_parameters(DRIFTED, 0)
    for _ in range(3):
        step(params)


def check_without_params_the_updates_are_compared():
    optimizer = rd.DistributedOptimizer(optax.sgd(RANK + 1.0))
    optimizer.update(SAME, optimizer.init(SAME))
    with pytest.raises(rd.HorovodInternalError, match=r"updates\['first'\]"):
        optimizer.update(SAME, optimizer.init(SAME))
