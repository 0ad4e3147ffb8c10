"""Every version check, private PyTorch name and difference between back ends of this adapter."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from roundel.core.transports.torch_group.relay import listen

# PyTorch's stubs leave out the collectives of its back ends.
c10d: Any = torch.distributed
Backend = Any

_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
# The engine finds failures, so a back end must never give up on a peer that is only slow or
# suspended. This is about the most that fits 32 bits of milliseconds.
_NEVER = timedelta(days=24)
_UNUSED_TAG = 1
# NCCL's group reads these as it is made. By default it kills the process on an error or a stall,
# and keeps asking its store for orders. With these it aborts, and its next call raises.
_NCCL_VARIABLES = {
    ("TORCH_" if _VERSION >= (2, 2) else "") + "NCCL_ASYNC_ERROR_HANDLING": "2",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # After an error, it sleeps four times this before it aborts, and the exit waits for that. The
    # default makes a minute. This is time enough for `has_broken` to be asked.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
}


@dataclass(frozen=True)
class Accelerator:
    library: str  # "nccl", "rccl" or "xccl".
    device_type: str
    runtime: Any  # torch.cuda or torch.xpu.
    backend_class: Any

    def sleeping_event(self) -> Any:
        """An event whose `synchronize` doesn't keep a core busy, where there is a choice."""
        return self.runtime.Event(**{"blocking": True} if self.device_type == "cuda" else {})

    def is_capturing(self) -> bool:
        return bool(getattr(self.runtime, "is_current_stream_capturing", bool)())


def find_accelerator() -> Accelerator | None:
    """By how PyTorch was built, which says nothing of the machine."""
    if not c10d.is_available():
        return None
    if c10d.is_nccl_available():
        library = "rccl" if torch.version.hip else "nccl"
        return Accelerator(library, "cuda", torch.cuda, c10d.ProcessGroupNCCL)
    if getattr(c10d, "is_xccl_available", bool)():
        return Accelerator("xccl", "xpu", torch.xpu, c10d.ProcessGroupXCCL)
    return None


def make_gloo(store: Any, index: int, size: int, address: str) -> Backend:
    gloo = c10d.ProcessGroupGloo
    options = gloo._Options()
    try:
        # Lazy connections, which a variable can ask for, would need the store later on.
        options._devices = [gloo.create_device(hostname=address, lazy_init=False)]
    except TypeError:
        options._devices = [gloo.create_device(hostname=address)]
    options._timeout = _NEVER
    options._threads = 1
    return gloo(store, index, size, options)


def open_store(address: str) -> Any:
    """Given no socket, it would listen on every address."""
    listener = listen(address)
    return c10d.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,  # Sites build without it, and in older releases it takes no socket.
    )


def join_store(address: str, port: int) -> Any:
    return c10d.TCPStore(address, port, use_libuv=False)


def make_device_backend(
    accelerator: Accelerator, store: Any, index: int, ranks: tuple[int, ...]
) -> Backend:
    """The back end makes its communicator in its first collective."""
    backend_class = accelerator.backend_class
    store.set_timeout(_NEVER)
    if "Options" not in vars(backend_class):  # The first releases of XCCL.
        return backend_class(store, index, len(ranks))
    options = backend_class.Options()
    options._timeout = _NEVER
    wanted = {
        "is_high_priority_stream": True,
        "global_ranks_in_group": list(ranks),
        "group_name": f"roundel {hash(ranks):x}",
    }
    for name in filter(lambda name: hasattr(options, name), wanted):
        setattr(options, name, wanted[name])
    with _variables(_NCCL_VARIABLES):
        return backend_class(store, index, len(ranks), options)


def abort(backend: Backend) -> None:
    with contextlib.suppress(RuntimeError):
        if _is_gloo(backend):
            # Its `abort` does nothing, but a wait that times out closes all of its connections.
            nothing = torch.empty(1, dtype=torch.uint8, device="cpu")
            backend.recv_anysource([nothing], _UNUSED_TAG).wait(timedelta(milliseconds=1))
        else:
            # Until there was an `abort`, `_shutdown` did that, and also stopped the watchdog.
            _call_first(backend, "abort", "_shutdown", "_abort")


def has_broken(backend: Backend) -> bool:
    """Only NCCL's tells, and not in every release."""
    try:
        return not _is_gloo(backend) and backend.get_error().name != "SUCCESS"
    except (AttributeError, RuntimeError):
        return False


def shut_down(backends: list[Backend]) -> None:
    """Their work is through, so an error changes nothing. In 2.1 the destructor does this."""
    for backend in backends:
        if not _is_gloo(backend):
            with contextlib.suppress(RuntimeError):
                _call_first(backend, "shutdown", "_shutdown")


def gather_equal(backend: Backend, everyones: Tensor, own: Tensor) -> None:
    """Gloo was late to get this collective and the next."""
    if _is_gloo(backend):
        backend.allgather(list(everyones.view(-1, len(own))), own).wait()
    else:
        backend._allgather_base(everyones, own).wait()


def sum_and_scatter_equal(backend: Backend, own: Tensor, everyones: Tensor) -> None:
    if _is_gloo(backend):
        total = everyones.clone()
        backend.allreduce(total).wait()
        own.copy_(total.view(-1, len(own))[backend.rank()])
    else:
        backend._reduce_scatter_base(own, everyones).wait()


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one kernel where all releases get that right: not between dtypes, nor with empty ones."""
    dtype = targets[0].dtype
    if dtype == sources[0].dtype and dtype.is_floating_point and all(map(Tensor.numel, targets)):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def _is_gloo(backend: Backend) -> bool:
    return isinstance(backend, c10d.ProcessGroupGloo)


def _call_first(backend: Backend, *names: str) -> None:
    for name in names:
        if hasattr(backend, name):
            getattr(backend, name)()
            return


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
