"""One rank of between_hosts.py: Roundel, the bare transport and a bare TCP stream take turns."""

import json
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from stopwatch import Stopwatch
from time_torch import asynchronous, blocking, resnet50_gradients

import horovod.torch as hvd

FIRST_HOST, STORE_PORT, STREAM_PORT = "n1", 29600, 29601
SENT_BYTES = Path("/sys/class/net/eth0/statistics/tx_bytes")
SMALL_CALLS_PER_ROUND = 20


def bare_allreduce(transport: str) -> Callable[[torch.Tensor], object]:
    if transport == "mpi":
        from mpi4py import MPI

        return lambda tensor: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, tensor.numpy())
    address = f"tcp://{FIRST_HOST}:{STORE_PORT}"
    torch.distributed.init_process_group("gloo", address, rank=hvd.rank(), world_size=hvd.size())
    return torch.distributed.all_reduce


def connect_hosts() -> socket.socket | None:
    """A connection between the first ranks of the two hosts."""
    if hvd.rank() == 0:
        with socket.create_server((FIRST_HOST, STREAM_PORT)) as server:
            hvd.barrier()
            return server.accept()[0]
    hvd.barrier()
    return socket.create_connection((FIRST_HOST, STREAM_PORT)) if hvd.local_rank() == 0 else None


def trade(stream: socket.socket | None, outgoing: bytes, incoming: bytearray) -> None:
    """Sends in both directions at once. No allreduce between two hosts can send less."""
    if stream:
        sender = threading.Thread(target=stream.sendall, args=[outgoing])
        sender.start()
        assert stream.recv_into(incoming, 0, socket.MSG_WAITALL) == len(outgoing)
        sender.join()


class Race:
    def __init__(self, transport: str) -> None:
        self.stopwatch = Stopwatch(hvd.rank(), hvd.size())
        self.sent_bytes: dict[str, list[int]] = defaultdict(list)
        self._bare = bare_allreduce(transport)
        self._stream = connect_hosts()

    def run(self, case: str, sizes: list[int], rounds: int, with_stream: bool) -> None:
        """Roundel gets a tensor of each size. The bare transport gets them already fused."""
        pattern = (torch.arange(sum(sizes)) % 1021 + 1).float()
        tensors, fused = [torch.empty(size) for size in sizes], torch.empty_like(pattern)
        ours = blocking if len(sizes) == 1 else asynchronous
        # Each has a call, and the tensors that it sums.
        runners = {
            "Roundel": (partial(ours, tensors), tensors),
            "bare": (partial(self._bare, fused), [fused]),
        }
        if with_stream:
            buffers = pattern.numpy().tobytes(), bytearray(pattern.nbytes)
            runners["TCP"] = partial(trade, self._stream, *buffers), []

        for turn in range(1 + rounds):
            for runner in sorted(runners, reverse=turn % 2 == 0):
                call, summed = runners[runner]
                parts = pattern.split([len(tensor) for tensor in summed]) if summed else []
                for tensor, part in zip(summed, parts, strict=True):
                    torch.mul(part, hvd.rank() + 1, out=tensor)
                self._time(f"{case}/{runner}" if turn else "warm-up", call)
                for tensor, part in zip(summed, parts, strict=True):
                    expected = part * sum(range(1, hvd.size() + 1))
                    assert torch.equal(tensor, expected), f"{case}, {runner}: wrong sum"

    def _time(self, name: str, call: Callable[[], object]) -> None:
        before = int(SENT_BYTES.read_text())
        self.stopwatch.time_once(name, call)
        self.stopwatch.align()
        self.sent_bytes[name].append(int(SENT_BYTES.read_text()) - before)


def main(folder: Path, transport: str, rounds: int) -> None:
    hvd.init()
    assert (hvd.cross_size(), hvd.local_size()) == (2, 2)
    race = Race(transport)
    race.run("4 B", [1], rounds * SMALL_CALLS_PER_ROUND, with_stream=False)
    race.run("64 MiB", [16 << 20], rounds, with_stream=True)
    race.run("ResNet-50", [len(each) for each in resnet50_gradients()], rounds, with_stream=True)
    race.stopwatch.save()
    if hvd.local_rank() == 0:
        (folder / f"sent.{hvd.cross_rank()}").write_text(json.dumps(race.sent_bytes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
