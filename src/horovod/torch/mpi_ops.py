"""Alias of `roundel.torch.mpi_ops`."""

from roundel.torch.mpi_ops import *
