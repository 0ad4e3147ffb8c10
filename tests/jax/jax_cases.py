"""Each operation beside a NumPy model of its result and of its gradient."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import roundel.jax as rd

rd.init()
RANK, SIZE = rd.rank(), rd.size()
RANKS = range(SIZE)
ROOT = SIZE - 1


class Case(NamedTuple):
    """A model takes a list with every rank's array, and returns one like it."""

    call: Callable
    result: Callable
    gradient: Callable
    rows: int = 2 * SIZE

    def inputs(self, seed=0):
        return per_rank([(self.rows, 3)] * SIZE, seed)


def per_rank(shapes, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape).astype(np.float32) for shape in shapes]


def close(actual, expected, label=""):
    assert actual.shape == np.shape(expected), (label, actual.shape, np.shape(expected))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=label)


def _mean(arrays):
    return sum(arrays) / SIZE


def _exchanged(arrays):
    return [np.concatenate([np.split(each, SIZE)[rank] for each in arrays]) for rank in RANKS]


CASES = {
    "allreduce": Case(rd.allreduce, lambda xs: [_mean(xs)] * SIZE, lambda gs: [_mean(gs)] * SIZE),
    "scaled sum": Case(
        lambda x: rd.allreduce(x, op=rd.Sum, prescale_factor=0.5, postscale_factor=3),
        lambda xs: [1.5 * sum(xs)] * SIZE,
        lambda gs: [1.5 * sum(gs)] * SIZE,
    ),
    "allgather": Case(
        rd.allgather, lambda xs: [np.concatenate(xs)] * SIZE, lambda gs: np.split(_mean(gs), SIZE)
    ),
    "broadcast": Case(
        lambda x: rd.broadcast(x, ROOT),
        lambda xs: [xs[ROOT]] * SIZE,
        lambda gs: [_mean(gs) * (rank == ROOT) for rank in RANKS],
    ),
    "alltoall": Case(rd.alltoall, _exchanged, _exchanged),
    "uneven reducescatter": Case(
        rd.reducescatter,
        lambda xs: np.array_split(_mean(xs), SIZE),
        lambda gs: [np.concatenate(gs)] * SIZE,
        rows=2 * SIZE + 1,
    ),
    "scaled reducescatter": Case(
        lambda x: rd.reducescatter(x, op=rd.Sum, prescale_factor=0.5, postscale_factor=3),
        lambda xs: np.array_split(1.5 * sum(xs), SIZE),
        lambda gs: [1.5 * SIZE * np.concatenate(gs)] * SIZE,
    ),
}


def everything(arrays):
    """Runs every case, so that one compilation serves them all."""
    return {name: case.call(arrays[name]) for name, case in CASES.items()}


def inputs(seed=0):
    return {name: case.inputs(seed)[RANK] for name, case in CASES.items()}


def results(seed=0):
    return {name: case.result(case.inputs(seed))[RANK] for name, case in CASES.items()}


def all_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        close(actual[name], expected[name], name)
