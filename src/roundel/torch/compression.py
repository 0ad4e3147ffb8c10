"""Ways to shrink tensors for the exchange. Any object with the same two methods will do."""

import torch

from roundel.core.compression import Compressor, NoneCompressor, fp16_compressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]

FP16Compressor = fp16_compressor(
    torch.is_floating_point, lambda tensor, dtype: tensor.to(dtype), torch.float16
)


class Compression:
    """The built-in compressors."""

    none: Compressor = NoneCompressor
    fp16: Compressor = FP16Compressor
