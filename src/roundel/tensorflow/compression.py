"""Ways to make tensors smaller while they are exchanged."""

import tensorflow as tf

from roundel.core.compression import Compressor, NoneCompressor, fp16_compressor

__all__ = ["Compression"]


class Compression:
    """Any object with `compress` and `decompress` can stand in for these."""

    none: Compressor = NoneCompressor
    fp16: Compressor = fp16_compressor(lambda tensor: tensor.dtype.is_floating, tf.cast, tf.float16)
