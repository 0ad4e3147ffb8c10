"""The loop behind every binding's `elastic.run`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from roundel.core.errors import HorovodInternalError, HostsUpdatedInterrupt
from roundel.core.lifecycle import init, shutdown
from roundel.elastic._checkpoints import checkpointed
from roundel.elastic._state import State

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorates `func(state, ...)`, so that every rank starts it from the state of rank 0."""
    return run_fn(func, _join_again)


def _join_again() -> None:
    shutdown()
    init()


def run_fn(func: Callable[..., _Result], reset: Callable[[], object]) -> Callable[..., _Result]:
    """Wraps `func(state, ...)` so that it starts from the state of rank 0.

    After a HostsUpdatedInterrupt, `reset()` joins the job again and `func` starts over with the
    state as it is. A HorovodInternalError is raised to the caller. With a checkpoint folder, the
    state first becomes that of the newest checkpoint, and commits are written there.
    """

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> _Result:
        with checkpointed(state):
            return train(state, args, kwargs)

    def train(state: State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Result:
        in_sync = False
        while True:
            try:
                if not in_sync:
                    state.sync()
                return func(state, *args, **kwargs)
            except HostsUpdatedInterrupt as interrupt:
                in_sync = interrupt.skip_sync
            except HorovodInternalError as error:
                # Joining again would wait for a rank that nobody starts, or repeat a mismatch.
                raise HorovodInternalError(
                    f"{error}\nThis release can't recover from that in elastic.run. "
                    "Start the job again: with --checkpoint-dir, it resumes by itself."
                ) from error
            reset()
            state.on_reset()

    return wrapper
