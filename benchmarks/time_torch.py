"""One rank of versus_horovod.py: in-place float32 sums of PyTorch tensors."""

from collections.abc import Callable

import torch
from stopwatch import Stopwatch

import horovod.torch as hvd

# The bytes of each case, and how many calls to time.
SIZES = {
    "4 B": (4, 1000),
    "64 KiB": (64 << 10, 1000),
    "1 MiB": (1 << 20, 500),
    "16 MiB": (16 << 20, 50),
    "128 MiB": (128 << 20, 12),
}


def resnet50_gradients() -> list[torch.Tensor]:
    """In the order of the backward pass."""

    def convolution(inputs: int, outputs: int, kernel: int) -> list[int]:
        return [inputs * outputs * kernel * kernel, outputs, outputs]  # With its batch norm.

    sizes, channels = convolution(3, 64, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            sizes += convolution(channels, width, 1) + convolution(width, width, 3)
            sizes += convolution(width, 4 * width, 1)
            if block == 0:
                sizes += convolution(channels, 4 * width, 1)
            channels = 4 * width
    sizes += [channels * 1000, 1000]
    assert (len(sizes), sum(sizes)) == (161, 25_557_032)
    return [torch.empty(size) for size in reversed(sizes)]


def blocking(tensors: list[torch.Tensor]) -> None:
    hvd.allreduce_(tensors[0], op=hvd.Sum, name="tensor")


def asynchronous(tensors: list[torch.Tensor]) -> None:
    handles = [
        hvd.allreduce_async_(each, op=hvd.Sum, name=str(i)) for i, each in enumerate(tensors)
    ]
    for handle in handles:
        hvd.synchronize(handle)


def grouped(tensors: list[torch.Tensor]) -> None:
    hvd.grouped_allreduce_(tensors, op=hvd.Sum, name="group")


def main() -> None:
    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    stopwatch = Stopwatch(rank, size)

    def time(
        case: str,
        calls: int,
        reduce: Callable[[list[torch.Tensor]], None],
        tensors: list[torch.Tensor],
    ) -> None:
        stopwatch.time(
            case, calls, lambda: reduce(tensors), lambda: [each.fill_(rank + 1) for each in tensors]
        )
        assert all((each == size * (size + 1) / 2).all() for each in tensors), f"{case}: wrong sum"

    for case, (byte_count, calls) in SIZES.items():
        time(case, calls, blocking, [torch.empty(byte_count // 4)])
    time("ResNet-50, asynchronous", 12, asynchronous, resnet50_gradients())
    time("ResNet-50, grouped", 12, grouped, resnet50_gradients())
    stopwatch.save()


if __name__ == "__main__":
    main()
