"""A thread helper of Horovod's that other code imports."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

__all__ = ["in_thread"]


def in_thread(
    target: Callable[..., object],
    args: tuple[Any, ...] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    """Calls `target(*args)` on a new thread, and returns that. `silent` hides its exceptions."""
    if not isinstance(args, tuple):
        raise ValueError(f"args must be a tuple, not {args!r}.")

    def call() -> None:
        with contextlib.suppress(Exception) if silent else contextlib.nullcontext():
            target(*args)

    thread = threading.Thread(target=call, name=name, daemon=daemon)
    thread.start()
    return thread
