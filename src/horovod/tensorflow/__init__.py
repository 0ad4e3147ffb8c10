"""Alias of `roundel.tensorflow`."""

from horovod.common.util import gpu_available as gpu_available
from horovod.tensorflow import compression, elastic, functions, mpi_ops, sync_batch_norm, util
from roundel.tensorflow import *
from roundel.tensorflow.util import _executing_eagerly as _executing_eagerly
