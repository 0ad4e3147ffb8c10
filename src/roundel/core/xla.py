"""The handlers that TensorFlow and JAX register with XLA. csrc/bridges/xla.h describes them."""

import ctypes

import numpy as np

from roundel import _native

TARGET = "roundel"

_library = ctypes.CDLL(_native.__file__)

# By XLA's name for the platform.
HANDLERS = {
    "Host": _library.roundel_xla_on_cpu,
    "CUDA": _library.roundel_xla_on_cuda,
    "ROCM": _library.roundel_xla_on_rocm,
}

# A binding has the GPU's handler echo its transpose before relying on it. XLA is tempted to leave
# a transposed array where it lies.
SAMPLE = np.arange(6, dtype=np.float32).reshape(2, 3)


def register(api: int, platform: str) -> str | None:
    """Registers a handler through XLA's C table at the address `api`. Returns any refusal."""
    _library.roundel_xla_register.restype = ctypes.c_char_p
    refusal = _library.roundel_xla_register(
        ctypes.c_void_p(api), TARGET.encode(), platform.encode(), HANDLERS[platform]
    )
    return refusal.decode() if refusal else None


def use_nccl(is_on: bool) -> None:
    """Whether the CUDA handler submits what suits NCCL with `Route.STREAM`."""
    _library.roundel_xla_use_nccl(ctypes.c_bool(is_on))
