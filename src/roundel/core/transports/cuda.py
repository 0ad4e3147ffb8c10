"""The little that the NCCL transport needs of NVIDIA's driver, which comes with no package."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_ubyte, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_NOT_READY = 600  # CUDA_ERROR_NOT_READY


class Gpu:
    """A device's primary context, which is also XLA's, and a stream of our own in it.

    A thread calls `enter` before anything else. Streams and memory are addresses.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._driver = ctypes.CDLL("libcuda.so.1")
        device, uuid = c_int(), ctypes.create_string_buffer(16)
        self._context, stream = c_void_p(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDeviceGetUuid_v2", uuid, device)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.enter()
        self._call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        self.uuid = uuid.raw
        self.stream = stream.value or 0

    def enter(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    def close(self) -> None:
        self._call("cuStreamDestroy_v2", c_void_p(self.stream))

    def owns(self, stream: int) -> bool:
        context = c_void_p()
        self._call("cuStreamGetCtx", c_void_p(stream), byref(context))
        return context.value == self._context.value

    def is_idle(self, stream: int) -> bool:
        return self._call("cuStreamQuery", c_void_p(stream), allowed=_NOT_READY) == 0

    @contextmanager
    def zeros(self, size: int) -> Iterator[int]:
        """Bytes for work on our own stream. An error leaks them, as freeing waits for that work."""
        address = c_void_p()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
        self._call("cuMemsetD8Async", address, c_ubyte(0), c_size_t(size), c_void_p(self.stream))
        yield address.value or 0
        self._call("cuMemFree_v2", address)

    def upload(self, array: NDArray[Any], address: int) -> None:
        self._copy("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes)

    def download(self, address: int, like: NDArray[Any]) -> NDArray[Any]:
        array = np.empty_like(like)
        self._copy("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes)
        return array

    def _copy(self, function: str, to: int, source: int, size: int) -> None:
        self._call(function, c_void_p(to), c_void_p(source), c_size_t(size), c_void_p(self.stream))
        self._call("cuStreamSynchronize", c_void_p(self.stream))

    def _call(self, function: str, *arguments: Any, allowed: int = 0) -> int:
        error: int = getattr(self._driver, function)(*arguments)
        if error not in (0, allowed):
            text = ctypes.c_char_p()
            self._driver.cuGetErrorString(error, byref(text))
            raise RuntimeError(f"{function} gave error {error}: {(text.value or b'').decode()}")
        return error
