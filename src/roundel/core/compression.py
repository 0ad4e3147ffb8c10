"""The `Compression` namespace of a binding."""

from collections.abc import Callable
from typing import Any, Protocol


class Compressor(Protocol):
    def compress(self, tensor: Any) -> tuple[Any, Any]: ...
    def decompress(self, tensor: Any, ctx: Any) -> Any: ...


class NoneCompressor:
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


def fp16_compressor(
    is_floating: Callable[[Any], bool], cast: Callable[[Any, Any], Any], float16: Any
) -> Compressor:
    """The float16 compressor of a framework, from its test of a tensor and its `cast`."""

    class FP16Compressor:
        """Sends floating-point tensors as float16."""

        @staticmethod
        def compress(tensor: Any) -> tuple[Any, Any]:
            # bfloat16 is as small already, and float16 would cut its range.
            shrinks = is_floating(tensor) and "bfloat16" not in str(tensor.dtype)
            return (cast(tensor, float16) if shrinks else tensor), tensor.dtype

        @staticmethod
        def decompress(tensor: Any, ctx: Any) -> Any:
            return tensor if tensor.dtype == ctx else cast(tensor, ctx)

    return FP16Compressor
