"""Data-parallel training for TensorFlow, Keras, PyTorch and JAX.

Import the binding of your framework, such as `roundel.torch`. This module loads no framework.
"""

from roundel._shard import shard

__all__ = ["shard"]
__version__ = "0.1.0"
