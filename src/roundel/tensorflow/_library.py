"""Loads Roundel's kernels into TensorFlow. csrc/bridges/tensorflow_ops.cpp declares them."""

import ctypes
from pathlib import Path
from typing import Any

import tensorflow as tf

from roundel import _native
from roundel.tensorflow import _compat

native = ctypes.CDLL(_native.__file__)


def _load() -> Any:
    native.roundel_tensorflow_connect.restype = ctypes.c_char_p
    missing = native.roundel_tensorflow_connect(ctypes.c_bool(_compat.DONE_IS_BORROWED))
    if missing:
        raise ImportError(
            f"TensorFlow {tf.__version__} lacks {missing.decode()}, which Roundel needs. "
            "Install one of TensorFlow's usual builds for Linux."
        )
    return tf.load_op_library(str(Path(_native.__file__).with_name("_tensorflow_ops.so")))


kernels = _load()
