"""Timing inside a rank, for Horovod (on Python 3.9) and Roundel alike."""

import json
import mmap
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

WARM_UP_CALLS = 5
COUNTERS_APART = 16


def prepare_folder(folder: Path) -> None:
    (folder / "counters").write_bytes(bytes(4096))


def medians(folder: Path, size: int) -> dict[str, float]:
    """The seconds of each case of a finished job. A call lasts until its slowest rank returns."""
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    return {case: statistics.median(map(max, *(rank[case] for rank in ranks))) for case in ranks[0]}


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs" if seconds < 2e-3 else f"{seconds * 1e3:,.1f} ms"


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
        for _ in range(WARM_UP_CALLS + calls):
            prepare()
            self.time_once(case, call)
        del self._seconds[case][:WARM_UP_CALLS]

    def time_once(self, case: str, call: Callable[[], object]) -> None:
        self.align()
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        self._seconds.setdefault(case, []).append(seconds)

    def save(self) -> None:
        (self._folder / f"{self._rank}.json").write_text(json.dumps(self._seconds))

    def align(self) -> None:
        mine = self._counters[self._rank * COUNTERS_APART] + 1
        self._counters[self._rank * COUNTERS_APART] = mine
        for rank in range(self._size):
            while self._counters[rank * COUNTERS_APART] < mine:
                os.sched_yield()
