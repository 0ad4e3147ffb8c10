"""Base classes for data loaders, and prefetching on a thread."""

import collections
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

__all__ = ["AsyncDataLoaderMixin", "BaseDataLoader"]

_END_OF_EPOCH = object()


class BaseDataLoader:
    """An iterable of batches. Define `__len__`, `_iterate` and, if needed, `_process_batch`."""

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        raise NotImplementedError(f"{type(self).__name__} must define __len__().")

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate():
            yield self._process_batch(batch)

    def _iterate(self) -> Iterable[Any]:
        """The raw batches of one epoch."""
        raise NotImplementedError(f"{type(self).__name__} must define _iterate().")

    def _process_batch(self, batch: Any) -> Any:
        """Turns a raw batch into what iteration yields."""
        return batch


class AsyncDataLoaderMixin:
    """Runs a loader's `_iterate` ahead on a daemon thread. List it before the loader's class.

    The thread reads on into later epochs, until `async_loader_queue_size` batches wait; 0 means no
    thread. An iteration ends with the epoch, so after a `break` the next one yields the rest of it.
    An error in `_iterate` is raised to the consumer. `debug_data_loader` prints batch numbers.
    """

    _iterate: Callable[[], Iterable[Any]]
    _process_batch: Callable[[Any], Any]

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if async_loader_queue_size < 0:
            raise ValueError(
                f"async_loader_queue_size must be 0 or more, not {async_loader_queue_size}."
            )
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self._prefetcher: _Prefetcher | None = None
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        if self.async_loader_queue_size == 0:
            batches = self._iterate()
        else:
            if self._prefetcher is None or self._prefetcher.closed:
                self._prefetcher = _Prefetcher(self._iterate, self.async_loader_queue_size)
            batches = self._prefetcher.epoch()
        for number, batch in enumerate(batches):
            if self.debug_data_loader:
                print(f"{type(self).__name__}: batch {number}")
            yield self._process_batch(batch)

    def close_async_loader(self) -> None:
        """Drops what was read ahead and waits for the thread. A later iteration starts afresh."""
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None


class _Failure(NamedTuple):
    error: BaseException


class _Prefetcher:
    """A bounded queue that a thread keeps full, and whose closing wakes both of its ends."""

    def __init__(self, iterate: Callable[[], Iterable[Any]], capacity: int) -> None:
        self.closed = False
        self._capacity = capacity
        self._items: collections.deque[Any] = collections.deque()
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._produce, args=(iterate,), name="roundel-prefetch", daemon=True
        )
        self._thread.start()

    def epoch(self) -> Iterator[Any]:
        while (item := self._get()) is not _END_OF_EPOCH:
            if isinstance(item, _Failure):
                self.close()
                raise item.error
            yield item

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
        self._thread.join()

    def _produce(self, iterate: Callable[[], Iterable[Any]]) -> None:
        try:
            while all(map(self._put, iterate())) and self._put(_END_OF_EPOCH):
                pass
        except BaseException as error:
            self._put(_Failure(error))

    def _put(self, item: Any) -> bool:
        """Returns whether more is wanted."""
        with self._changed:
            self._changed.wait_for(lambda: self.closed or len(self._items) < self._capacity)
            self._items.append(item)
            self._changed.notify_all()
            return not self.closed

    def _get(self) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self.closed or self._items)
            self._changed.notify_all()
            return _END_OF_EPOCH if self.closed else self._items.popleft()
