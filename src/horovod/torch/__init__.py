"""Alias of `roundel.torch`."""

from horovod.torch import compression, elastic, functions, mpi_ops, optimizer, sync_batch_norm
from roundel.torch import *
