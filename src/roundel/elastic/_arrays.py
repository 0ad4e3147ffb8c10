"""Arrays as bytes, and the safetensors file that holds them."""

import importlib
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from roundel.elastic._errors import CheckpointError, Damaged

MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors.

# What every release of safetensors knows. Other arrays are stored as their bytes.
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAMED = {*_CODES, "complex64", "complex128"} - {"bfloat16"}


class Raw(NamedTuple):
    """An array of any framework. `data` is its bytes in C order, as a flat array of uint8."""

    dtype: Any  # A name, or else NumPy's description.
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


def from_bytes(data: bytes | bytearray) -> Raw:
    return Raw("uint8", (len(data),), np.frombuffer(data, np.uint8))


def from_numpy(array: NDArray[Any]) -> Raw | None:
    """None if the dtype can't be written down."""
    dtype = array.dtype
    is_named = dtype.name in _NAMED or dtype.type.__module__.startswith("ml_dtypes")
    try:
        description = dtype.name if is_named and dtype.isnative else dtype_to_descr(dtype)
        if _numpy_dtype(description) != dtype:
            return None
    except (Damaged, TypeError, ValueError):
        return None
    flat = np.ascontiguousarray(array).reshape(-1)
    data = flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8)
    return Raw(description, array.shape, data)


def to_numpy(raw: Raw) -> NDArray[Any]:
    dtype = _numpy_dtype(raw.dtype)
    if math.prod(raw.shape) * dtype.itemsize != raw.data.size:
        raise Damaged(f"an array of {dtype} and shape {raw.shape} has {raw.data.size} bytes")
    return np.ndarray(raw.shape, dtype, raw.data)


def _numpy_dtype(description: Any) -> np.dtype[Any]:
    if isinstance(description, str) and description.isidentifier() and description not in _NAMED:
        kind = getattr(_require("ml_dtypes", f"to read arrays of {description}"), description)
        if not issubclass(kind, np.generic):
            raise Damaged(f"{description!r} is not a dtype")
        dtype: np.dtype[Any] = np.dtype(kind)
    else:
        dtype = descr_to_dtype(description)
    if dtype.hasobject:  # Its bytes would be taken for addresses.
        raise Damaged(f"an array of {dtype} can't be made from bytes")
    return dtype


def serialize(arrays: Mapping[str, Raw]) -> list[memoryview]:
    """The pieces of a safetensors file, which share the arrays' memory.

    The library's own writer copies every array, and in most releases holds the GIL until the disk
    has taken them all, which would stop training.
    """
    entries, offset = {}, 0
    # Widest first, so that every array is aligned for those who map the file.
    ordered = sorted(arrays.items(), key=lambda item: -_item_bytes(item[1]))
    for key, raw in ordered:
        code = _CODES.get(str(raw.dtype))
        entries[key] = {
            "dtype": code or "U8",
            "shape": raw.shape if code else raw.data.shape,
            "data_offsets": (offset, offset + raw.data.size),
        }
        offset += raw.data.size
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise CheckpointError(f"The state has {len(arrays)} arrays, too many for a checkpoint.")
    start = memoryview(len(header).to_bytes(8, "little") + header)
    return [start, *(raw.data.data for _, raw in ordered)]


def _item_bytes(raw: Raw) -> int:
    return raw.data.size // (math.prod(raw.shape) or 1) if str(raw.dtype) in _CODES else 1


def deserialize(content: bytes) -> dict[str, NDArray[np.uint8]]:
    """The bytes of each array, writable."""
    safetensors = require_safetensors()
    try:
        entries = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise Damaged(f"its arrays are not in safetensors format: {error}") from error
    return {key: np.frombuffer(entry["data"], np.uint8) for key, entry in entries}


def require_safetensors() -> Any:
    return _require("safetensors", "for checkpoints")


def _require(package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise CheckpointError(
            f"Roundel needs {package} {purpose}: pip install {package}"
        ) from error
