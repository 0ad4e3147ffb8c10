"""Data-parallel training for TensorFlow, Keras, PyTorch and JAX.

Import the binding of your framework, such as `roundel.torch`. This module loads no framework.
"""

from roundel._shard import shard
from roundel.core.device import device

__all__ = ["device", "shard"]
__version__ = "0.1.0"
