"""A rank's batches, epoch by epoch."""

import contextlib
import operator
from collections.abc import Callable, Generator, Iterator
from itertools import count, islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundel.spark._data import frames, plan, stream
from roundel.spark._data.columns import DataError
from roundel.spark._data.dataset import Dataset
from roundel.spark._data.sparse import Sparse, dense
from roundel.spark._data.stream import Block

_WINDOW_BYTES = 16 << 20
_WINDOW_ROWS = 1 << 18  # More would not stay in the cache while short rows are shuffled.
_LANES = 4

Batch = dict[str, NDArray[Any]]


class Reader:
    """Over all ranks, a pass has every row once, and each rank takes the same number of steps.

    All ranks must give the same arguments but for `rank`. The batches depend on nothing else, so a
    resumed run gets those that it would have got. No batch is empty.

    Args:
        steps_per_epoch: By default an epoch is one pass. Otherwise each epoch goes on where the
            one before stopped, and a new pass begins whenever one ends.
        transformation_fn: Gets many batches' rows at once, on the caller's thread. If it changes
            their number, those batches change in size, so that the steps stay the same.
        cache: Keeps this rank's rows in memory. It then has the same rows in every pass.
        shuffle_rows: How many rows are shuffled together, after the row groups have been.
    """

    def __init__(
        self,
        dataset: Dataset,
        rank: int = 0,
        size: int = 1,
        *,
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int = 0,
        steps_per_epoch: int | None = None,
        transformation_fn: Callable[[Any], Any] | None = None,
        cache: bool = False,
        shuffle_rows: int | None = None,
    ) -> None:
        counts = {"batch_size": batch_size, "steps per epoch": steps_per_epoch}
        for name, value in {**counts, "shuffle_buffer_size": shuffle_rows}.items():
            if value is not None and operator.index(value) < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")
        if not 0 <= rank < size:
            raise ValueError(f"There is no rank {rank} among {size}.")
        dataset.require_rows(size)
        self._dataset, self._batch_size = dataset, batch_size
        self._rank, self._size = rank, size
        self._shuffle, self._seed = shuffle, seed % 2**64
        self._transformation, self._cache = transformation_fn, cache
        self._mine = plan.share(dataset.rows, rank, size)
        self._pass_steps = plan.count_steps(dataset.rows, size, batch_size)
        self.steps = steps_per_epoch or self._pass_steps

        # A transformation_fn gets sparse vectors as dense ones.
        dense_bytes = sum(
            column.nbytes
            for name, column in dataset.columns.items()
            if transformation_fn or not dataset.is_sparse(name)
        )
        rows = min(_WINDOW_BYTES // max(dataset.row_bytes, dense_bytes), _WINDOW_ROWS)
        self._window_rows = shuffle_rows if shuffle and shuffle_rows else max(rows, 1)
        self._cached: Block | None = None
        self._paused: tuple[int, Generator[Batch, None, None]] | None = None

    def epoch(self, number: int) -> Generator[Batch, None, None]:
        """Exactly `steps` batches. The arrays are the caller's to keep or to change."""
        first = number * self.steps
        if self._paused and self._paused[0] == first:
            (_, batches), self._paused = self._paused, None
        else:
            self.close()
            batches = self._from_step(first)
        with contextlib.ExitStack() as unfinished:
            unfinished.callback(batches.close)
            yield from islice(batches, self.steps - 1)
            last = next(batches)
            # A caller that counts steps never asks for more, so this can't wait until it does.
            if (first + self.steps) % self._pass_steps:
                self.close()
                self._paused = first + self.steps, batches
                unfinished.pop_all()
        yield last

    def step_rows(self, epoch: int, step: int) -> int:
        """The rows of all ranks in that step, unless `transformation_fn` changes their number."""
        step = (epoch * self.steps + step) % self._pass_steps
        return plan.step_rows(self._dataset.rows, self._size, self._batch_size, step)

    def close(self) -> None:
        """Lets go of the thread and the files that an epoch leaves when it ends within a pass."""
        if self._paused:
            (_, batches), self._paused = self._paused, None
            batches.close()

    def _from_step(self, step: int) -> Generator[Batch, None, None]:
        first, skipped = divmod(step, self._pass_steps)
        for number in count(first):
            sizes = len(self._mine), self._pass_steps, self._batch_size, self._window_rows
            windows = list(plan.windows(*sizes))
            read = self._from_memory if self._cache else self._from_files
            with contextlib.closing(read(number, [each.rows for each in windows])) as blocks:
                for window in windows:
                    if skipped >= window.steps:
                        next(blocks)
                    else:
                        yield from self._batches(next(blocks), window, skipped)
                    skipped = max(skipped - window.steps, 0)

    def _batches(self, block: Block, window: plan.Window, skipped: int) -> Iterator[Batch]:
        cuts = plan.cuts(window, self._batch_size)
        if self._transformation:
            block = frames.transform(self._transformation, block)
            if (rows := stream.length(block) if block else 0) < window.steps:
                raise DataError(
                    f"transformation_fn left {rows} of {window.rows} rows, too few for "
                    f"{window.steps} steps. Filter the DataFrame before fit() instead."
                )
            if rows != window.rows:
                cuts = plan.even_cuts(rows, window.steps)
        columns: list[tuple[str, Any]] = list(block.items())
        spans = pairwise(cuts[skipped:])
        if any(isinstance(column, Sparse) for _, column in columns):
            return ({name: dense(column[a:b]) for name, column in columns} for a, b in spans)
        return ({name: column[a:b] for name, column in columns} for a, b in spans)

    def _from_files(self, number: int, counts: list[int]) -> Generator[Block, None, None]:
        groups = [file.groups for file in self._dataset.files]
        line = plan.stretches(groups, self._mine, self._random(number, 0))
        random = self._random(number, 1 + self._rank)
        order = random.permutation(max(counts)) if random else None
        return stream.read(self._dataset, plan.turns(line, counts, _LANES if random else 1), order)

    def _from_memory(self, number: int, counts: list[int]) -> Generator[Block, None, None]:
        if self._cached is None:
            (self._cached,) = self._from_files(0, [len(self._mine)])
        random = self._random(number, 1 + self._rank)
        order = random.permutation(len(self._mine)) if random else np.arange(len(self._mine))
        for rows in np.split(order, np.cumsum(counts[:-1], dtype=int)):
            yield {name: column[rows] for name, column in self._cached.items()}

    def _random(self, number: int, purpose: int) -> np.random.Generator | None:
        if not self._shuffle:
            return None
        return np.random.default_rng(
            np.random.SeedSequence(self._seed, spawn_key=(number, purpose))
        )
