"""The way through host memory that programs for an accelerator take, run on the CPU."""

import contextlib

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.interpreters import mlir
from jax_cases import RANK, all_close, everything, inputs, results

import roundel.jax as rd
from roundel.jax import _collective, _gradients


@contextlib.contextmanager
def rank_0_without_the_bridge():
    """The other ranks keep it, which shows that the two ways pair up."""
    rules = mlir._platform_specific_lowerings["cpu"]
    primitives = [_collective.primitive, _gradients._watch] if RANK == 0 else []
    removed = {primitive: rules.pop(primitive) for primitive in primitives}
    yield
    rules.update(removed)


@rank_0_without_the_bridge()
def check_operations():
    program = jax.jit(lambda arrays: (rd.barrier(), everything(arrays))[1])
    assert ("@roundel(" in program.lower(inputs()).as_text()) == (RANK != 0)
    all_close(program(inputs()), results())


@rank_0_without_the_bridge()
def check_divergence():
    optimizer = rd.DistributedOptimizer(optax.sgd(0.1))
    update = jax.jit(optimizer.update)
    same = {"weights": jnp.ones(2, jnp.bfloat16)}
    for _ in range(3):
        update(same, optimizer.init(same), same)
    drifted = {"weights": same["weights"] + RANK}
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"params\['weights'\]"):
        jax.block_until_ready(update(same, optimizer.init(same), drifted))


def check_a_program_for_an_xpu_is_refused_with_the_way_out():
    traced = jax.jit(rd.allreduce).trace(1.0)
    with pytest.raises(NotImplementedError, match=r"on oneapi\. Call the operation outside jit"):
        traced.lower(lowering_platforms=("oneapi",))
