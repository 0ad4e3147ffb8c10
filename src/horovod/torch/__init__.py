"""Alias of `roundel.torch`."""

from horovod.torch import compression, functions, mpi_ops, optimizer, sync_batch_norm
from roundel.torch import *
