"""The integer handles of asynchronous operations."""

import itertools
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

_numbers = itertools.count(1)


class Pending(Protocol):
    """An operation of the engine's, or a binding's wrapper of one."""

    def done(self) -> bool: ...

    def wait(self) -> None: ...


class _Handle(int):
    """Takes its result with it, so that handles which nobody waits for don't add up."""

    pending: ClassVar[dict[int, tuple[Pending, Callable[[], Any]]]] = {}

    is_copied = False

    def __del__(self) -> None:
        if not self.is_copied:
            self.pending.pop(self, None)

    def __int__(self) -> int:
        """A plain copy, as in an array, may outlive this object and still be waited for."""
        self.is_copied = True
        return super().__int__()

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def make_handle(operation: Pending, result: Callable[[], Any]) -> int:
    """`synchronize` will call `result` once the operation has succeeded, and return its value."""
    number = next(_numbers)
    _Handle.pending[number] = operation, result
    return _Handle(number)


def poll(handle: int) -> bool:
    """Whether `synchronize` would return without waiting."""
    entry = _Handle.pending.get(handle)
    return entry is None or entry[0].done()


def synchronize(handle: int) -> Any:
    """Waits for an asynchronous operation and returns its result. A spent handle gives None."""
    entry = _Handle.pending.get(handle)
    if entry is None:
        return None
    operation, result = entry
    try:
        operation.wait()
    finally:
        # After Ctrl-C the operation goes on, and the handle stays good.
        if operation.done():
            _Handle.pending.pop(handle, None)
    return result()
