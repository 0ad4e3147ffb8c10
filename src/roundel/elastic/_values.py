"""Python values as JSON and arrays, and back. docs/checkpoints.md defines each form.

Every name and layout here is part of the format: add to them, and never change one.
"""

import math
import pickle
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import PosixPath
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from roundel.elastic._arrays import Raw, from_bytes, from_numpy, to_numpy
from roundel.elastic._errors import CheckpointError, Damaged

MAX_DEPTH = 100
_EXACT_IN_JSON = 1 << 53
_ALLOW_PICKLE = "--checkpoint-allow-pickle (ROUNDEL_CHECKPOINT_ALLOW_PICKLE=1)"
_FACTORIES = {kind.__name__: kind for kind in (dict, float, int, list, set)}


class Form(NamedTuple):
    """How to store one type: `split` gives simpler values, from which `join` makes it again.

    `split` returns None for a value that it can't take apart. `join` gets what a file says, so it
    must run nothing that the file names. It may raise anything.
    """

    matches: Callable[[Any], bool]
    split: Callable[[Any], Any]
    join: Callable[[Any], Any]


def exactly(kind: type) -> Callable[[Any], bool]:
    """A subclass would come back as its base."""
    return lambda value: type(value) is kind


def _split_array(array: NDArray[Any]) -> Any:
    if array.dtype.kind == "O" or (array.dtype.kind == "T" and array.dtype == np.dtype("T")):
        return [array.dtype.kind, list(array.shape), array.reshape(-1).tolist()]
    return from_numpy(array)


def _join_array(parts: Any) -> NDArray[Any]:
    if isinstance(parts, Raw):
        return to_numpy(parts)
    kind, shape, items = parts
    array = np.empty(len(listed(items)), {"O": "O", "T": "T"}[kind])
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(listed(shape))


def _split_defaultdict(value: defaultdict[Any, Any]) -> Any:
    names = [name for name, kind in _FACTORIES.items() if kind is value.default_factory]
    return [names[0], dict(value)] if names else None


# Each binding adds its framework's types.
FORMS: dict[str, Form] = {
    "int": Form(exactly(int), hex, lambda text: int(text, 16)),
    "float": Form(
        exactly(float),
        lambda value: struct.pack(">d", value).hex(),
        lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    ),
    "complex": Form(
        exactly(complex), lambda z: [z.real, z.imag], lambda parts: complex(*listed(parts))
    ),
    "bytes": Form(exactly(bytes), from_bytes, lambda raw: raw.data.tobytes()),
    "bytearray": Form(exactly(bytearray), from_bytes, lambda raw: bytearray(raw.data.data)),
    "tuple": Form(exactly(tuple), list, lambda items: tuple(listed(items))),
    "set": Form(exactly(set), list, lambda items: set(listed(items))),
    "frozenset": Form(exactly(frozenset), list, lambda items: frozenset(listed(items))),
    "range": Form(
        exactly(range), lambda r: [r.start, r.stop, r.step], lambda parts: range(*listed(parts))
    ),
    "deque": Form(
        exactly(deque),
        lambda value: [list(value), value.maxlen],
        lambda parts: deque(listed(parts[0]), parts[1]),
    ),
    "OrderedDict": Form(exactly(OrderedDict), dict, lambda plain: OrderedDict(plain.items())),
    "Counter": Form(exactly(Counter), dict, lambda plain: Counter(dict(plain.items()))),
    "defaultdict": Form(
        exactly(defaultdict),
        _split_defaultdict,
        lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1].items()),
    ),
    "path": Form(exactly(PosixPath), str, PosixPath),
    "numpy.array": Form(exactly(np.ndarray), _split_array, _join_array),
    "numpy.scalar": Form(
        lambda value: isinstance(value, np.generic),
        lambda value: from_numpy(np.asarray(value)),
        lambda raw: to_numpy(raw).reshape(())[()],
    ),
}


def listed(items: Any) -> list[Any]:
    """Anything else might be a `range`, which is short in a file and endless in memory."""
    if type(items) is not list:
        raise Damaged(f"a {type(items).__name__} stands where a list belongs")
    return items


def encode(value: Any, allow_pickle: bool) -> tuple[Any, dict[str, Raw]]:
    """What JSON can hold, and the arrays that it names. They share the value's memory."""
    arrays: dict[str, Raw] = {}

    def visit(value: Any, path: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise CheckpointError(
                f"Can't write {path[:80]}... to a checkpoint: it is nested more than {MAX_DEPTH} "
                "deep, or contains itself."
            )
        kind, depth = type(value), depth + 1
        if _is_plain(value):
            return value
        if kind is list:
            return [visit(item, f"{path}/{index}", depth) for index, item in enumerate(value)]
        if kind is dict:
            pairs = [
                [visit(key, path, depth), visit(item, _child(path, key), depth)]
                for key, item in value.items()
            ]
            return {"dict": pairs}
        if kind is Raw:
            key = path
            while key in arrays or key in ("", "__metadata__"):
                key += f"#{len(arrays)}"
            arrays[key] = value
            return {"data": [key, visit(value.dtype, path, depth), list(value.shape)]}
        for name, form in FORMS.items():
            if form.matches(value) and (parts := form.split(value)) is not None:
                return {name: visit(parts, path, depth)}
        return {"pickle": visit(_pickled(value, path, allow_pickle), path, depth)}

    return visit(value, "", 0), arrays


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is int:
        return bool(abs(value) < _EXACT_IN_JSON)
    return value is None or kind in (bool, str) or (kind is float and math.isfinite(value))


def _child(path: str, key: Any) -> str:
    """Only for people to read, in errors and as the names of arrays."""
    is_short = isinstance(key, str) or _is_plain(key)
    name = str(key)[:200].encode(errors="replace").decode() if is_short else type(key).__name__
    return f"{path}/{name}" if path else name


def _pickled(value: Any, path: str, allow_pickle: bool) -> Raw:
    kind = type(value)
    problem = f"Can't write {path} to a checkpoint: it is a {kind.__module__}.{kind.__qualname__}"
    if not allow_pickle:
        raise CheckpointError(
            f"{problem}, which only pickle can store, and loading a pickle runs code. Track plain "
            f"values in its place, such as its state dict, or pass {_ALLOW_PICKLE}."
        )
    try:
        return from_bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise CheckpointError(f"{problem}, which can't be pickled: {error}") from error


def decode(document: Any, arrays: Mapping[str, NDArray[np.uint8]], allow_pickle: bool) -> Any:
    """Undoes `encode`. Raises Damaged for nonsense, and CheckpointError for what it may not do."""
    unused = dict(arrays)  # Each serves once, so a small file can't make a large value.

    def visit(node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise Damaged(f"its values are nested more than {MAX_DEPTH} deep")
        depth += 1
        if type(node) is list:
            return [visit(item, depth) for item in node]
        if type(node) is not dict:
            return node
        ((name, content),) = node.items()
        if name == "dict":
            return {visit(key, depth): visit(item, depth) for key, item in content}
        if name == "data":
            key, dtype, shape = content
            if not all(type(size) is int and size >= 0 for size in shape):
                raise Damaged(f"the shape of {key!r} is not a list of sizes")
            return Raw(visit(dtype, depth), tuple(shape), unused.pop(key))
        if name == "pickle":
            return _unpickled(visit(content, depth).data, allow_pickle)
        if name not in FORMS:
            raise CheckpointError(
                f"It holds a value of type {name[:80]!r}. Import Roundel's module for that "
                "framework, or use the release of Roundel that wrote it."
            )
        return FORMS[name].join(visit(content, depth))

    try:
        return visit(document, 0)
    except (CheckpointError, Damaged, MemoryError):
        raise
    except Exception as error:
        raise Damaged(f"its values make no sense ({type(error).__name__}: {error})") from error


def _unpickled(data: NDArray[np.uint8], allow_pickle: bool) -> Any:
    if not allow_pickle:
        raise CheckpointError(
            f"It holds a pickle, and loading that runs code. If you trust it, pass {_ALLOW_PICKLE}."
        )
    try:
        return pickle.loads(data.data)
    except Exception as error:  # The script has changed, so an older checkpoint would be no help.
        raise CheckpointError(f"A pickle in it can't be loaded: {error!r}") from error
