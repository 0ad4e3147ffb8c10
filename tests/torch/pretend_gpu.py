"""Makes CPU tensors take the route of a GPU's, with Gloo in NCCL's place. Import it before `init`.

Work runs at once, but each stream knows how far it has waited for the others. So `watching` finds
the accesses that would race on a real device, and the memory that its allocator could reuse early.
"""

import atexit
import contextlib
import os
import shutil
import tempfile
import threading
from collections import Counter
from types import SimpleNamespace

import torch
import torch.distributed
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten

from roundel._native import Tensors
from roundel.cluster.devices import Device
from roundel.core import world
from roundel.core.transports import torch_group
from roundel.core.transports.torch_group import _compat, devices, forming
from roundel.torch import _collectives, _plain

NCCL_NUMBERS = {torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32, torch.float64}

machine = SimpleNamespace(gpus=8, all_use_one=False, is_capturing=False, fault=None)
calls = []  # Of the back ends: (name, dtype, elements).
running = threading.Event()  # While it is clear, queued work doesn't finish.
running.set()
_thread = threading.local()
_watch = None


class Event:
    def __init__(self, blocking=False):
        self.clock = None

    def query(self):
        return running.is_set()

    def synchronize(self):
        running.wait()


class Stream:
    def __init__(self, device=None, priority=0):
        self.clock = Counter()

    def record_event(self, event=None):
        event = event or Event()
        event.clock = self.clock.copy()
        return event

    def wait_event(self, event):
        self.clock |= event.clock


_default_stream = Stream()


class Runtime:
    """In place of torch.cuda."""

    Event = Event
    Stream = Stream

    def current_stream(self, device=None):
        return getattr(_thread, "stream", _default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        is_carrier = threading.current_thread().name == "roundel-carrier"
        assert not is_carrier or hasattr(_thread, "device"), "the carrier has chosen no device"
        before, _thread.stream = self.current_stream(), stream
        try:
            with _Accesses() if is_carrier and _watch else contextlib.nullcontext():
                yield
        finally:
            _thread.stream = before

    def set_device(self, device):
        _thread.device = device

    def is_initialized(self):
        return False

    def is_current_stream_capturing(self):
        return machine.is_capturing

    def get_device_properties(self, index):
        return SimpleNamespace(uuid=0 if machine.all_use_one else world.current.membership.rank)


runtime = Runtime()


class Nccl:
    """Refuses what NCCL refuses, and works on a stream of its own."""

    class Options:
        is_high_priority_stream = False

    def __init__(self, store, index, size, options):
        modes = [value for name, value in os.environ.items() if "ASYNC_ERROR_HANDLING" in name]
        assert "2" in modes
        if machine.fault == "is refused":
            raise TypeError("incompatible constructor arguments")
        if machine.fault == "never connects":
            threading.Event().wait()
        self._gloo = _compat.make_gloo(store, index, size, world.current.membership.address)
        self._stream = Stream()
        self._is_aborted = False

    def allreduce(self, tensor, op=torch.distributed.ReduceOp.SUM):
        if machine.fault == "raises on rank 1":
            self._gloo.allreduce(torch.zeros(1)).wait()  # Until all have a back end to abort.
            if self._gloo.rank() == 1:
                raise RuntimeError("unhandled system error")
        if machine.fault == "corrupts":
            tensor[-1] += 1
        return self._queue("allreduce", tensor, tensor, lambda: self._gloo.allreduce(tensor, op))

    def broadcast(self, tensor, root):
        return self._queue("broadcast", tensor, tensor, lambda: self._gloo.broadcast(tensor, root))

    def _allgather_base(self, out, own):
        assert len(out) == len(own) * self._gloo.size()
        return self._queue("gather", out, own, lambda: _compat.gather_equal(self._gloo, out, own))

    def _reduce_scatter_base(self, out, own):
        assert len(own) == len(out) * self._gloo.size()
        scatter = _compat.sum_and_scatter_equal
        return self._queue("scatter", out, own, lambda: scatter(self._gloo, out, own))

    def alltoall_base(self, out, own, *sizes):
        return self._queue("alltoall", out, own, lambda: self._gloo.alltoall_base(out, own, *sizes))

    def get_error(self):
        return SimpleNamespace(
            name="COMM_ERROR" if machine.fault == "loses its link" else "SUCCESS"
        )

    def abort(self):
        calls.append(("abort", None, 0))
        self._is_aborted = True
        _compat.abort(self._gloo)
        running.set()

    def shutdown(self):
        assert running.is_set(), "work is still queued"
        calls.append(("shutdown", None, 0))
        if machine.fault == "never closes":
            threading.Event().wait()

    def _queue(self, name, output, source, start):
        assert not self._is_aborted
        assert output.dtype == source.dtype
        assert output.dtype in NCCL_NUMBERS
        assert all(each.is_contiguous() for each in (output, source))
        calls.append((name, source.dtype, source.numel()))
        self._stream.wait_event(runtime.current_stream().record_event())
        if watch := _watch:
            watch.access(source, self._stream, False, name)
            watch.access(output, self._stream, True, name)
            watch.recorded.update((_key(each), self._stream) for each in (source, output))
        with _disable_current_modes():
            if work := start():
                work.wait()
        end = self._stream.record_event()
        return SimpleNamespace(wait=lambda: runtime.current_stream().wait_event(end))


def _key(tensor):
    return tensor.untyped_storage().data_ptr()


class _Watch:
    def __init__(self):
        self.races = []
        self.recorded = set()
        self._history = {}
        self._storages = []  # So that no address comes twice.

    def access(self, tensor, stream, writes, what):
        if not tensor.numel():
            return
        self._storages.append(tensor.untyped_storage())
        history = self._history.setdefault(_key(tensor), [])
        for other, time, wrote, earlier in history:
            if (writes or wrote) and stream.clock[other] < time:
                self.races.append(f"{what} doesn't wait for {earlier}")
        stream.clock[stream] += 1
        history.append((stream, stream.clock[stream], writes, what))

    def faults(self):
        return self.races + [
            f"the allocator doesn't know of {what}"
            for key, history in self._history.items()
            for stream, _, _, what in history
            if stream is not history[0][0] and (key, stream) not in self.recorded
        ]


class _Accesses(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if (watch := _watch) and not function.is_view:
            arguments = function._schema.arguments
            given = {**dict(zip((a.name for a in arguments), args, strict=False)), **(kwargs or {})}
            uses = [(given.get(a.name), a.alias_info and a.alias_info.is_write) for a in arguments]
            for value, writes in [*uses, (result, True)]:
                for each in tree_flatten(value)[0]:
                    if isinstance(each, torch.Tensor) and each.layout is torch.strided:
                        watch.access(each, runtime.current_stream(), writes, str(function))
        return result


@contextlib.contextmanager
def watching():
    """Gives a list, which at the end holds the faults in the use of tensors made meanwhile."""
    global _watch
    faults, _watch = [], _Watch()
    try:
        with _Accesses():
            yield faults
        faults += _watch.faults()
    finally:
        _watch = None


def _record_stream(tensor, stream):
    if watch := _watch:
        watch.recorded.add((_key(tensor), stream))


def _open_store(address):
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return _FileStore(address, f"{folder}/store")


class _FileStore(torch.distributed.FileStore):
    def __init__(self, address, port):
        super().__init__(port, -1)
        self.port = port


def _visible_devices(environ):
    return [Device("nvidia", f"0000:{index:02}:00.0") for index in range(machine.gpus)]


torch.Tensor.record_stream = _record_stream
_compat.find_accelerator = lambda: _compat.Accelerator("nccl", "cpu", runtime, Nccl)
torch_group.visible_devices = forming.visible_devices = _visible_devices
devices.assigned_index = lambda: world.current.membership.local_rank % machine.gpus
_collectives.plain_buffer = lambda tensor: None
_plain._TENSORS = Tensors((type("Unused", (torch.Tensor,), {}),))
# A TCPStore asks the name server about each connection, so it runs only in the lab.
if os.environ.get("TEST_PRETEND_GPU") != "in the lab":
    _compat.open_store, _compat.join_store = _open_store, _FileStore
