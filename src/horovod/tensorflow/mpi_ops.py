"""Alias of `roundel.tensorflow.mpi_ops`."""

from roundel.tensorflow.mpi_ops import *
from roundel.tensorflow.mpi_ops import _basics as _basics
