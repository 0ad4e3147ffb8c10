"""Training state that can be committed, restored and synchronised, and a sampler that resumes."""

from collections.abc import Callable
from typing import TypeVar

from roundel.core.basics import init, shutdown
from roundel.elastic import run_fn
from roundel.torch.elastic.sampler import ElasticSampler
from roundel.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run"]

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorates `func(state, ...)`, so that every rank starts it from the state of rank 0."""
    return run_fn(func, _join_again)


def _join_again() -> None:
    shutdown()
    init()
