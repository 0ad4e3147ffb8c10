"""Data loaders and their prefetching."""

import itertools
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from horovod.data import AsyncDataLoaderMixin, BaseDataLoader

pytestmark = pytest.mark.timeout(60)


class Loader(BaseDataLoader):
    def __init__(self, read):
        self.read = read
        self.epochs = itertools.count()

    def _iterate(self):
        return self.read(next(self.epochs))

    def _process_batch(self, batch):
        return [batch]


class AsyncLoader(AsyncDataLoaderMixin, Loader):
    pass


def epoch(loader):
    return [batch for (batch,) in loader]


def prefetching():
    return any(thread.name == "roundel-prefetch" for thread in threading.enumerate())


def test_a_plain_loader_processes_each_batch():
    assert epoch(Loader(lambda _: "abc")) == ["a", "b", "c"]
    with pytest.raises(NotImplementedError, match="_iterate"):
        next(iter(BaseDataLoader()))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    epochs=st.lists(st.lists(st.sampled_from([0, 1, None, ValueError("data")])), min_size=1),
    size=st.integers(0, 5),
)
def test_each_iteration_yields_one_epoch_whatever_the_batches(epochs, size):
    loader = AsyncLoader(size, read=lambda number: epochs[number % len(epochs)])
    assert [epoch(loader) for _ in epochs] == epochs
    assert prefetching() == (size > 0)
    loader.close_async_loader()
    assert not prefetching()


def test_it_reads_ahead_into_the_next_epoch_but_no_further_than_the_queue():
    read, is_ahead = [], threading.Event()

    def batches(number):
        for batch in range(100 if number else 1):
            read.append((number, batch))
            if len(read) == 5:
                is_ahead.set()
            yield batch

    loader = AsyncLoader(3, read=batches)
    assert epoch(loader) == [0]
    is_ahead.wait()
    loader.close_async_loader()
    # Three batches were in the queue, and the thread held one more.
    assert read == [(0, 0), (1, 0), (1, 1), (1, 2), (1, 3)]


def test_after_a_break_the_next_iteration_ends_the_epoch():
    loader = AsyncLoader(read=lambda _: range(3))
    assert next(iter(loader)) == [0]
    assert [epoch(loader), epoch(loader)] == [[1, 2], [0, 1, 2]]
    loader.close_async_loader()


def test_an_error_reaches_the_consumer_in_order_and_the_loader_stays_usable():
    def batches(number):
        yield number
        if number == 0:
            raise OSError("disk")

    loader = AsyncLoader(read=batches)
    iterator = iter(loader)
    assert next(iterator) == [0]
    with pytest.raises(OSError, match="disk"):
        next(iterator)
    assert epoch(loader) == [1]
    loader.close_async_loader()


def test_closing_ends_an_endless_epoch():
    loader = AsyncLoader(2, read=lambda _: itertools.count())
    loader.close_async_loader()
    seen = []
    for batch in loader:
        seen += batch
        loader.close_async_loader()
    assert seen == [0]
    assert not prefetching()


def test_debugging_prints_batch_numbers(capsys):
    epoch(AsyncLoader(0, True, lambda _: "ab"))
    assert capsys.readouterr().out == "AsyncLoader: batch 0\nAsyncLoader: batch 1\n"


def test_a_negative_queue_size_is_refused():
    with pytest.raises(ValueError, match="async_loader_queue_size"):
        AsyncLoader(-1, read=None)
