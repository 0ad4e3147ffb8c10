"""Reads a rank's stretches of Parquet into windows.

Each piece goes to its place in the window as soon as it is decoded, while it is still in the
cache. That is the only copy of a wide column, and it also does the shuffling. A narrow one is
shuffled when it is whole: the threads would fight over its cache lines.
"""

import functools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from roundel.spark._data import files
from roundel.spark._data.columns import DataError
from roundel.spark._data.dataset import Dataset
from roundel.spark._data.plan import Stretch
from roundel.spark._data.sparse import Rows, Sparse, dense

_PIECE_BYTES = 2 << 20
_NARROW_BYTES = 16
_THREADS = 2
_FOOTERS = 32  # Kept, since a large file's takes longer to parse than a row group to read.

Block = dict[str, Rows]


def read(
    dataset: Dataset,
    windows: Iterable[Mapping[Stretch, int]],
    order: NDArray[Any] | None,
) -> Generator[Block, None, None]:
    """Fills the next window on other threads, while the caller uses this one.

    A window has so many further rows of each stretch. `order` is a permutation of at least as many
    rows as any window has, or None. Drawing it costs as much as moving ten narrow columns, so the
    windows share it.
    """

    @functools.lru_cache(_FOOTERS)
    def footer(path: str) -> Any:
        with files.opened(dataset.fs, path) as parquet:
            return parquet.metadata

    @functools.cache
    def shuffle_of(rows: int) -> _Shuffle | None:
        return None if order is None else _Shuffle(order[order < rows])

    cursors: dict[Stretch, _Cursor] = {}

    def start(counts: Mapping[Stretch, int]) -> _Window:
        rows = sum(counts.values())
        window, position = _Window(dataset, rows, shuffle_of(rows)), 0
        for stretch, count in counts.items():
            if stretch not in cursors:
                cursors[stretch] = _Cursor(dataset, stretch, footer)
            window.work.append(pool.submit(window.fill, position, cursors[stretch].take(count)))
            position += count
        window.shuffles = [pool.submit(window.shuffle, name) for name in window.narrow]
        return window

    pool = ThreadPoolExecutor(_THREADS, "roundel-reader")
    try:
        started = map(start, windows)
        coming = next(started, None)
        while coming:
            block = coming.result()  # First, since only one thread at a time may use a cursor.
            coming = next(started, None)
            yield block
    finally:
        pool.shutdown(cancel_futures=True)
        for cursor in cursors.values():
            cursor.close()


class _Cursor:
    """How far a stretch has been read. Its file is open from the first row to the last."""

    def __init__(self, dataset: Dataset, stretch: Stretch, footer: Callable[[str], Any]) -> None:
        self._dataset, self._stretch, self._footer = dataset, stretch, footer
        self._file = dataset.files[stretch.file]
        self._left = stretch.stop - stretch.start
        self._batches, self._spare = self._read(), None

    def take(self, count: int) -> Iterator[Block]:
        self._left -= count
        while count:
            batch = next(self._batches) if self._spare is None else self._spare
            self._spare = None
            if len(batch) > count:
                batch, self._spare = batch.slice(0, count), batch.slice(count)
            count -= len(batch)
            with files.blaming(self._file.path):
                block = self._dataset.decode(self._file, batch)
            yield block
        if not self._left:
            self.close()

    def close(self) -> None:
        self._spare = None
        self._batches.close()

    def _read(self) -> Generator[Any, None, None]:
        file, group, skipped = self._file, self._stretch.group, self._stretch.start
        footer = self._footer(file.path)
        with files.opened(self._dataset.fs, file.path, footer) as parquet:
            if (footer.num_rows, footer.num_row_groups) != (sum(file.groups), len(file.groups)):
                raise DataError("The data has changed since training began.")
            stored = [name for name in self._dataset.columns if name not in file.constants]
            pieces = max(file.groups[group] * self._dataset.row_bytes // _PIECE_BYTES, 1)
            rows = -(-file.groups[group] // pieces)
            # Arrow can't seek in a row group, so what lies before the stretch is read and dropped.
            for batch in parquet.iter_batches(rows, [group], stored, use_threads=False):
                if skipped < len(batch):
                    yield batch.slice(skipped) if skipped else batch
                skipped = max(skipped - len(batch), 0)
            raise DataError("A row group has fewer rows than the footer says.")


class _Shuffle:
    """Row i of a window is row `order[i]` of those read, whose row j goes to `places[j]`."""

    def __init__(self, order: NDArray[Any]) -> None:
        self.order = order

    @functools.cached_property
    def places(self) -> NDArray[Any]:
        places = np.empty_like(self.order)
        places[self.order] = np.arange(len(places))
        return places


class _Window:
    def __init__(self, dataset: Dataset, rows: int, shuffle: _Shuffle | None) -> None:
        self.work: list[Future[list[Block]]] = []
        self.shuffles: list[Future[None]] = []
        self._dataset, self._shuffle = dataset, shuffle
        self._arrays = {
            name: _empty((rows, *column.shape), column.dtype)
            for name, column in dataset.columns.items()
            if not dataset.is_sparse(name)
        }
        self._items = {name: _as_items(array) for name, array in self._arrays.items()}
        self.narrow = {
            name
            for name in self._arrays
            if shuffle and dataset.columns[name].nbytes <= _NARROW_BYTES
        }

    def fill(self, position: int, pieces: Iterable[Block]) -> list[Block]:
        """Gives back the columns that stay sparse."""
        rest, shuffle = [], self._shuffle
        for piece in pieces:
            span = slice(position, position + length(piece))
            for name, items in self._items.items():
                where = shuffle.places[span] if shuffle and name not in self.narrow else span
                items[where] = _as_items(dense(piece.pop(name)))
            rest.append(piece)
            position = span.stop
        return rest

    def shuffle(self, name: str) -> None:
        """Must be queued after all the `work`."""
        assert self._shuffle
        for each in self.work:
            each.result()
        items = self._items[name]
        # The copy also brings the column into this core's cache. The default mode makes another.
        items.copy().take(self._shuffle.order, 0, items, mode="wrap")

    def result(self) -> Block:
        rest = [piece for each in self.work for piece in each.result()]
        for shuffled in self.shuffles:
            shuffled.result()
        return {
            name: self._arrays[name] if name in self._arrays else self._sparse(name, rest)
            for name in self._dataset.columns
        }

    def _sparse(self, name: str, pieces: Sequence[Block]) -> Sparse:
        whole = Sparse.join([Sparse.of(piece[name]) for piece in pieces])
        return whole[self._shuffle.order] if self._shuffle else whole


def length(block: Block) -> int:
    return len(next(iter(block.values())))


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """From Arrow's pool, which keeps its pages. NumPy would get fresh ones for every window."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * dtype.itemsize))


def _as_items(array: NDArray[Any]) -> NDArray[Any]:
    """A view with one item for each row, which NumPy moves much faster than a short row."""
    if array.ndim == 1 or array.dtype.hasobject:
        return array
    return array.reshape(len(array), -1).view(f"V{array[0].nbytes}")[:, 0]
