"""What a rank costs besides the exchange itself: memory, idle time, restarts and checksums.

    roundel run -np 2 python benchmarks/footprint.py

Each figure is that of the worst rank. The exit status is 1 when one is over its limit.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np

import roundel.numpy as hvd
from roundel.core.buffers import describe_array
from roundel.core.divergence import WeightWatch

MIB = 1 << 20


def resident_mib(field: str = "VmRSS") -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def peak_growth_mib(before_mib: float, array_mib: int) -> float:
    """Counts the engine's start too, and the pages of other ranks' slots that this one reads."""
    array = np.ones(array_mib * MIB // 4, np.float32)
    hvd.allreduce_(array, op=hvd.Sum)
    assert array[0] == array[-1] == hvd.size()
    return resident_mib("VmHWM") - before_mib - array_mib


def growth_under_new_names_mib() -> float:
    array = np.zeros(1, np.float32)

    def reduce(numbers: range) -> float:
        for number in numbers:
            hvd.allreduce_(array, name=f"tensor {number}")
        return resident_mib()

    # The first pass touches every page of the log.
    before = reduce(range(-20_000, 0))
    return reduce(range(1_000_000)) - before


def idle_percent(sleeps: bool) -> float:
    """A rank that doesn't sleep waits for those that do."""
    hvd.barrier()
    before = time.process_time()
    time.sleep(5 * sleeps)
    hvd.barrier()
    return (time.process_time() - before) / 5 * 100


def restart_ms() -> float:
    times = []
    for _ in range(21):
        hvd.barrier()
        start = time.perf_counter()
        hvd.shutdown()
        hvd.init()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def watch_percent() -> float:
    """Of the first 1,000 steps of a small model: 8 dense layers of width 768, and 64 examples."""
    weights = [np.eye(768, dtype=np.float32) for _ in range(8)]
    labels = [f"layer {index}" for index in range(len(weights))]
    watch, watching = WeightWatch(hvd.global_process_set), 0.0
    start = time.perf_counter()
    for _ in range(1000):
        inputs = [np.full((64, 768), hvd.rank() + 1, np.float32)]
        for weight in weights:
            inputs.append(inputs[-1] @ weight)
        error, gradients = inputs.pop(), []
        for weight in reversed(weights):
            gradients.insert(0, inputs.pop().T @ error)
            error = error @ weight.T
        for weight, gradient in zip(weights, hvd.grouped_allreduce_(gradients), strict=True):
            weight -= 1e-9 * gradient
        stepped = time.perf_counter()
        if watch.count_step():
            watch.compare(labels, [describe_array(each) for each in weights])
        watching += time.perf_counter() - stepped
    return watching / (time.perf_counter() - start) * 100


def main() -> int:
    before_mib = resident_mib()
    hvd.init()
    figures = [
        ("Added by an in-place allreduce of 16 MiB", peak_growth_mib(before_mib, 16), 16, "MiB"),
        ("Added by an in-place allreduce of 3 GiB", peak_growth_mib(before_mib, 3072), 16, "MiB"),
        ("Growth over a million new names", growth_under_new_names_mib(), 1, "MiB"),
        ("An idle rank's share of a core", idle_percent(True), 0.5, "%"),
        ("A waiting rank's share of a core", idle_percent(hvd.rank() == 0), 0.5, "%"),
        ("Shutdown and init", restart_ms(), 50, "ms"),
        ("Comparing weights, of a training run", watch_percent(), 0.1, "%"),
    ]
    worst = hvd.allreduce([value for _, value, _, _ in figures], op=hvd.Max)
    if hvd.rank() != 0:
        return 0
    print("| Figure | Measured | Limit |\n|---|--:|--:|")
    for (name, _, limit, unit), value in zip(figures, worst, strict=True):
        print(f"| {name} | {value:.2f} {unit} | {limit} {unit} |")
    return int(any(worst > [limit for _, _, limit, _ in figures]))


if __name__ == "__main__":
    sys.exit(main())
