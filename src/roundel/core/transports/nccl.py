"""NCCL on XLA's stream, for the compiled programs of TensorFlow and JAX. It is opt-in.

`suits_nccl` in csrc/bridges/xla.cpp decides which operations come here. They are all on the global
process set, so one communicator serves.
"""

import importlib
import importlib.util
import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundel._native import DeviceBatch, Engine, Kind
from roundel.core import operations, world, xla
from roundel.core.buffers import describe_array
from roundel.core.device import device
from roundel.core.log import log
from roundel.core.objects import allgather_object
from roundel.core.reduction import Average, Sum
from roundel.core.rendezvous import Membership
from roundel.core.settings import Settings
from roundel.core.sharing import share
from roundel.core.transports.cuda import Gpu
from roundel.core.transports.deadline import within

_POLL_S = 50e-6
# NCCL may wait for a peer that is gone, even to close.
_CLOSE_S = 10.0
_ALIGNMENT = 256
_SAMPLE_COUNT = 1 << 18
# The sample's sums are exact, but NCCL rounds each share of a mean.
_TOLERANCES = {Sum: 0.0, Average: 1e-3}
_ITEM_BYTES = {"bfloat16": 2}  # NumPy knows the others.

Tensor = tuple[str, list[int], int]  # The dtype, the shape and the address.


def missing() -> str | None:
    if not all(map(importlib.util.find_spec, ["nccl", "nccl.bindings"])):
        return "nccl4py is not installed. Run `pip install 'roundel[nccl]'`"
    return None


def offer(membership: Membership, settings: Settings) -> str | None:
    """What is missing is left to `connect_devices`, so that the user hears of it."""
    has_xla = any(sys.modules.get(name) for name in ("jax", "tensorflow"))
    return "nccl" if settings.device_operations == "nccl" and has_xla else None


def connect_devices(membership: Membership, settings: Settings) -> "NcclTransport | None":
    """Connects, and checks NCCL against the host path, which must be running."""
    transport = NcclTransport(world.require().engine)
    try:
        _start(transport, membership, settings.start_timeout_s)
    except BaseException as error:
        transport.close(failed=True)
        if not isinstance(error, _Unusable):
            raise
        if membership.rank == 0:
            log(
                settings,
                f"warning: NCCL was asked for, and can't be used. {error}\n"
                "TensorFlow and JAX will exchange through host memory instead, on all ranks.",
                shown_up_to="ERROR",
            )
        return None
    xla.use_nccl(True)
    return transport


class _Unusable(Exception):
    """Raised on all ranks alike."""


def _start(transport: "NcclTransport", membership: Membership, timeout_s: float) -> None:
    rank = membership.rank

    def where(rank: int) -> str:
        return f"{rank} ({membership.hosts[membership.host_of[rank]]})"

    def on_all_ranks(work: Callable[[], Any]) -> Any:
        """NCCL's calls wait for every rank, so none may go on after one has failed."""
        result = problem = None
        try:
            result = within(timeout_s, work, transport.check_job)
        except Exception as error:
            problem = str(error)[:500] or repr(error)
        for ranks, reported in share("nccl problem", problem):
            if reported:
                others = f" and {len(ranks) - 1} more" if ranks[1:] else ""
                raise _Unusable(f"On rank {where(ranks[0])}{others}: {reported}")
        return result

    uuid, unique_id = on_all_ranks(partial(transport.open, makes_id=rank == 0))
    gathered = allgather_object((uuid, unique_id), name="nccl ids")
    owners: dict[bytes, int] = {}
    for other, (uuid, _) in enumerate(gathered):
        if owners.setdefault(uuid, other) != other:
            raise _Unusable(
                f"Ranks {where(owners[uuid])} and {where(other)} share a GPU, which NCCL refuses."
            )
    on_all_ranks(partial(transport.connect, gathered[0][1], rank, membership.size))

    sample = ((np.arange(_SAMPLE_COUNT) + rank) % 7).astype(np.float32)
    for op in _TOLERANCES:
        expected = sample.copy()
        buffers = [describe_array(expected)]
        operations.start(Kind.ALLREDUCE, buffers, buffers, name="nccl check", op=op, wait=True)
        on_all_ranks(partial(transport.compare, sample, op, expected))


class NcclTransport:
    """`open`, `connect` and `compare` come first, in this order, on any thread."""

    _gpu: Gpu
    _nccl: Any  # nccl4py's bindings of the C functions, which take addresses.

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._comm: Any = None
        self._lock = threading.Lock()  # Keeps a poll from using a communicator that has ended.

    def open(self, makes_id: bool) -> tuple[bytes, bytes]:
        """The GPU's UUID, and an id for the communicator if one is asked for."""
        if reason := missing():
            raise ImportError(f"{reason}.")
        self._nccl = importlib.import_module("nccl.bindings.nccl")
        self._gpu = Gpu(device())
        self._nccl.get_version()  # Loads the library.
        return self._gpu.uuid, bytes(self._nccl.get_unique_id()) if makes_id else b""

    def connect(self, unique_id: bytes, rank: int, size: int) -> None:
        self._gpu.enter()
        self._comm = self._nccl.comm_init_rank(size, bytearray(unique_id), rank)

    def compare(self, sample: NDArray[Any], op: int, expected: NDArray[Any]) -> None:
        gpu = self._gpu
        gpu.enter()
        with gpu.zeros(sample.nbytes) as address:
            gpu.upload(sample, address)
            tensors = [(sample.dtype.name, [sample.size], address)]
            self._exchange(Kind.ALLREDUCE, op, 0, tensors, tensors, gpu.stream)
            found = gpu.download(address, sample)
        wrong = np.flatnonzero(~np.isclose(found, expected, rtol=_TOLERANCES[op], atol=0))
        if wrong.size:
            raise ValueError(
                f"a test allreduce gave {found[wrong[0]]} through NCCL and {expected[wrong[0]]} "
                f"through host memory; {wrong.size} of {sample.size} values differ."
            )

    def run(self, batch: DeviceBatch) -> None:
        """Waits for the GPU too. An aborted kernel leaves garbage, which nobody may go on with."""
        gpu = self._gpu
        gpu.enter()
        exchange = partial(self._exchange, batch.kind, batch.op, batch.root)
        if not batch.tokens:
            # This rank has joined. NCCL reads results back, so the tensors can't share memory.
            sizes = [(_bytes(each) // _ALIGNMENT + 1) * _ALIGNMENT for each in batch.inputs]
            with gpu.zeros(sum(sizes)) as first:
                starts = itertools.accumulate(sizes, initial=first)
                zeros = [(dtype, shape, next(starts)) for dtype, shape, _ in batch.inputs]
                exchange(zeros, zeros, gpu.stream)
            return
        streams = list(dict.fromkeys(batch.tokens))
        if not all(map(gpu.owns, streams)):
            raise RuntimeError(
                f"NCCL is connected to GPU {gpu.index}, and the program runs on another. "
                "Call hvd.use_device() right after hvd.init()."
            )
        for other in streams[1:]:
            self._wait(other)
        exchange(batch.inputs, batch.outputs, streams[0])

    def close(self, failed: bool) -> None:
        with self._lock:
            comm, self._comm = self._comm, None
        if comm is None:
            return
        xla.use_nccl(False)

        def end() -> None:
            self._gpu.enter()
            (self._nccl.comm_abort if failed else self._nccl.comm_destroy)(comm)
            self._gpu.close()

        # All results are in or the job has failed already, so an error here changes nothing.
        with suppress(Exception):
            within(_CLOSE_S, end)

    def check_job(self) -> None:
        if reason := self._engine.failure():
            raise RuntimeError(reason)

    def _exchange(
        self,
        kind: Kind,
        op: int,
        root: int,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        stream: int,
    ) -> None:
        try:
            self.check_job()  # After a failure, the engine has given the memory back to XLA.
            self._nccl.group_start()
            for sent, received in zip(inputs, outputs, strict=True):
                if _bytes(sent):
                    self._enqueue(kind, op, root, sent, received, stream)
            self._nccl.group_end()
            self._wait(stream)
        except Exception:
            # At once, since whoever could call `shutdown` may be waiting for this stream.
            self.close(failed=True)
            raise

    def _enqueue(
        self, kind: Kind, op: int, root: int, sent: Tensor, received: Tensor, stream: int
    ) -> None:
        nccl, addresses, place = self._nccl, (sent[2], received[2]), (self._comm, stream)
        if kind is Kind.BROADCAST:
            nccl.broadcast(*addresses, _bytes(sent), nccl.DataType.Uint8, root, *place)
        elif kind is Kind.ALLGATHER:
            nccl.all_gather(*addresses, _bytes(sent), nccl.DataType.Uint8, *place)
        else:
            reduce = {Kind.ALLREDUCE: nccl.all_reduce, Kind.REDUCESCATTER: nccl.reduce_scatter}
            dtype, shape, _ = received
            how = {Sum: nccl.RedOp.Sum, Average: nccl.RedOp.Avg}[op]
            reduce[kind](*addresses, math.prod(shape), nccl.DataType[dtype.title()], how, *place)

    def _wait(self, stream: int) -> None:
        """Polls, because a kernel whose peer has died spins until it is aborted."""
        while True:
            is_idle = self._gpu.is_idle(stream)
            # After the query, so that a stream which an abort has emptied is never a success.
            with self._lock:
                if self._comm is None:
                    raise RuntimeError("NCCL was aborted.")
                error = self._nccl.Result(self._nccl.comm_get_async_error(self._comm))
            if error is not self._nccl.Result.Success:
                raise RuntimeError(f"NCCL reports {error.name}. NCCL_DEBUG=WARN may say why.")
            if is_idle:
                return
            self.check_job()
            time.sleep(_POLL_S)


def _bytes(tensor: Tensor) -> int:
    dtype, shape, _ = tensor
    return math.prod(shape) * (_ITEM_BYTES.get(dtype) or np.dtype(dtype).itemsize)
