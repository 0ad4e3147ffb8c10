"""Alias of `roundel.tensorflow`."""

from horovod.common.util import gpu_available as gpu_available
from horovod.tensorflow import compression, functions, sync_batch_norm
from roundel.tensorflow import *
from roundel.tensorflow.util import _executing_eagerly as _executing_eagerly
