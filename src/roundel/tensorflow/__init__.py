"""Roundel for TensorFlow: `import roundel.tensorflow as hvd`."""

import tensorflow as _tf

from roundel.core import precision as _precision
from roundel.tensorflow import _autotuning, elastic, functions, mpi_ops, util
from roundel.tensorflow._device import use_device
from roundel.tensorflow._optimizer import DistributedOptimizer
from roundel.tensorflow._tape import DistributedGradientTape, PartialDistributedGradientTape
from roundel.tensorflow.compression import Compression
from roundel.tensorflow.functions import *  # noqa: F403
from roundel.tensorflow.mpi_ops import *  # noqa: F403
from roundel.tensorflow.sync_batch_norm import SyncBatchNormalization
from roundel.tensorflow.util import _executing_eagerly as _executing_eagerly

__all__ = [
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
    "elastic",
    "mpi_ops",
    "use_device",
    "util",
]
__all__ += functions.__all__
__all__ += mpi_ops.__all__

_precision.set_keras_policy(_tf)
_autotuning.intercept_iteration()
