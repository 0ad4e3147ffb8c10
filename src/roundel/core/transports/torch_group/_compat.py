"""Every version check and private PyTorch name of this adapter."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

# PyTorch's stubs leave out the collectives of its back ends.
c10d: Any = torch.distributed
Backend = Any

# The engine finds failures, so a back end must never give up on a peer that is only slow or
# suspended. This is about the most that fits 32 bits of milliseconds.
NEVER = timedelta(days=24)

_UNUSED_TAG = 1


def make_gloo(store: Any, index: int, size: int, address: str) -> Backend:
    gloo = c10d.ProcessGroupGloo
    options = gloo._Options()
    try:
        # Lazy connections, which a variable can ask for, would need the store later on.
        options._devices = [gloo.create_device(hostname=address, lazy_init=False)]
    except TypeError:
        options._devices = [gloo.create_device(hostname=address)]
    options._timeout = NEVER
    options._threads = 1
    return gloo(store, index, size, options)


def abort_gloo(backend: Backend) -> None:
    """Gloo's `abort` does nothing, but a wait that times out closes all of its connections."""
    with contextlib.suppress(RuntimeError):
        nothing = torch.empty(1, dtype=torch.uint8, device="cpu")
        backend.recv_anysource([nothing], _UNUSED_TAG).wait(timedelta(milliseconds=1))
