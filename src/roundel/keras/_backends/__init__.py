"""What the Keras binding needs from TensorFlow, PyTorch or JAX. Only the one in use is imported."""

import functools
import importlib
from typing import Any

from roundel.keras import _compat
from roundel.keras._backends.base import Backend

__all__ = ["Backend", "of"]

_CLASSES = {"tensorflow": "TensorFlowBackend", "torch": "TorchBackend", "jax": "JaxBackend"}


@functools.cache
def of(keras: Any) -> Backend:
    name = keras.backend.backend()
    if name not in _CLASSES:
        raise ImportError(
            f"roundel.keras can't train on the {name} back end. "
            "Set KERAS_BACKEND to tensorflow, torch or jax."
        )
    module = importlib.import_module(f"{__name__}.{name}")
    backend: Backend = getattr(module, _CLASSES[name])(keras)
    return backend


default = of(_compat.keras)
