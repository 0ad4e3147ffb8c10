"""A collective operation apart from its tensors, as the eager, graph and XLA routes all take it."""

from collections.abc import Sequence
from typing import NamedTuple

from roundel.core.operations import Kind
from roundel.core.reduction import Sum


class Call(NamedTuple):
    """An alltoall has the tensors [rows, splits], and empty splits ask for equal shares."""

    kind: Kind
    process_set_id: int
    name: str | None = None
    ignore_name_scope: bool = False
    op: int = Sum
    prescale_factor: float = 1.0
    postscale_factor: float = 1.0
    root_rank: int = 0
    grouped: bool = False
    sends_weights: bool = False
    labels: Sequence[str] = ()  # What an error calls each tensor.
