"""The base classes of every binding's training state."""

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any


class State:
    """What the ranks must agree on. A subclass defines `save`, `restore` and `sync`.

    `bcast_object(obj)` returns rank 0's object, and `get_rank()` this process's rank.
    """

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def save(self) -> None:
        """Takes a snapshot in this rank's memory."""
        raise NotImplementedError(f"{type(self).__name__} must define save().")

    def restore(self) -> None:
        """Goes back to the last snapshot, which stays valid."""
        raise NotImplementedError(f"{type(self).__name__} must define restore().")

    def sync(self) -> None:
        """Gives every rank the values of rank 0. Every rank calls it."""
        raise NotImplementedError(f"{type(self).__name__} must define sync().")

    def commit(self) -> None:
        """Calls `save`, then `check_host_updates`. Every rank calls it at the same step."""
        self.save()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Returns at once: the hosts of a job never change in this release."""

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions for `on_reset` to call, in order and without arguments."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Calls `reset`, then the callbacks. `run` calls it after joining the job again."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def reset(self) -> None:
        """Does nothing. Override it to adapt to the job's new size."""


class ObjectState(State):
    """A state whose keywords become attributes. Their values must be picklable.

    The constructor takes a snapshot of those attributes, and doesn't call a subclass's `save`.
    """

    def __init__(
        self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        for name in kwargs:
            if hasattr(State, name):
                raise ValueError(f"Can't track {name!r}: the state has a method of that name.")
        self._assign(kwargs)
        self._saved_state = copy.deepcopy(kwargs)

    def save(self) -> None:
        self._saved_state = copy.deepcopy(self._tracked())

    def restore(self) -> None:
        self._assign(copy.deepcopy(self._saved_state))

    def sync(self) -> None:
        if self._saved_state:
            values = self._bcast_object(self._tracked())
            self._assign(values)
            self._saved_state = copy.deepcopy(values)

    def _tracked(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    if TYPE_CHECKING:  # The attributes are only known at run time.

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...
