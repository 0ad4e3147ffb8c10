"""Timing inside a rank, for Horovod (on Python 3.9) and Roundel alike."""

import json
import mmap
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

WARM_UP_CALLS = 5
COUNTERS_APART = 16


class Stopwatch:
    """Aligns the ranks through a file of counters, so that neither library does it for itself."""

    def __init__(self, rank: int, size: int) -> None:
        self._folder = Path(sys.argv[1])
        self._rank, self._size = rank, size
        self._seconds: dict[str, list[float]] = {}
        with (self._folder / "counters").open("r+b") as file:
            self._counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")

    def time(
        self,
        case: str,
        calls: int,
        call: Callable[[], object],
        prepare: Callable[[], object] = lambda: None,
    ) -> None:
        seconds = []
        for _ in range(WARM_UP_CALLS + calls):
            prepare()
            self._align()
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        self._seconds[case] = seconds[WARM_UP_CALLS:]

    def save(self) -> None:
        (self._folder / f"{self._rank}.json").write_text(json.dumps(self._seconds))

    def _align(self) -> None:
        mine = self._counters[self._rank * COUNTERS_APART] + 1
        self._counters[self._rank * COUNTERS_APART] = mine
        for rank in range(self._size):
            while self._counters[rank * COUNTERS_APART] < mine:
                os.sched_yield()
