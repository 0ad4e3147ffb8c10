"""`roundel.keras`, with the signatures that differ in `horovod.keras`."""

from typing import Any

import roundel.keras as _keras
from horovod.keras import callbacks, elastic
from roundel.core.basics import *
from roundel.core.reduction import Average
from roundel.keras import (
    Compression,
    PartialDistributedOptimizer,
    allgather,
    broadcast,
    broadcast_global_variables,
    load_model,
    reducescatter,
    remove_process_set,
    use_device,
)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Any = None,
) -> Any:
    """An optimizer like `optimizer` that reduces gradients over the ranks. See `roundel.keras`."""
    return _keras.DistributedOptimizer(
        optimizer,
        name,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        gradient_predivide_factor,
        op,
        num_groups=num_groups,
        groups=groups,
    )


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = True,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Any:
    """The mean of `value` over the ranks. To choose an `op`, also pass `average=None`."""
    if average and op is None:
        average = None  # The default deserves no warning.
    return _keras.allreduce(
        value, name, average, prescale_factor, postscale_factor, op, compression
    )
