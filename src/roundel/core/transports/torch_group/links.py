"""The back ends of a transport, one for each group of ranks, from their forming to their end."""

import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from roundel.core.rendezvous import Membership
from roundel.core.settings import Settings
from roundel.core.sharing import share
from roundel.core.transports.torch_group import _compat
from roundel.core.transports.torch_group.relay import Contact, Notes, Relay

# NCCL takes seconds to end on a large job, and may wait for a rank that is busy or gone.
_END_S = 10.0
# How long an aborted call gets to return. One of Gloo's that was cut off in mid-message never does.
_RETURN_S = 0.5


@dataclass(frozen=True)
class Link:
    """A back end among `size` ranks, for tensors on `device`."""

    backend: _compat.Backend
    device: torch.device
    index: int
    size: int


class Links:
    """Making it is a collective over the world. All members of a group call `form` together.

    A thread that comes back from PyTorch while the interpreter finalises aborts the process, and a
    back end's destructor waits for its calls. So `close` ends the call that is running, and then
    destroys the back ends, unless that call is stuck for good.
    """

    def __init__(
        self,
        name: str,
        membership: Membership,
        settings: Settings,
        form: Callable[[Notes, tuple[int, ...]], Link],
    ) -> None:
        self._form = form
        self._timeout_s = settings.gloo_timeout_s
        self._links: dict[tuple[int, ...], Link] = {}
        self._forming: Notes | None = None
        self._in_use = threading.Lock()
        self._has_ended = False
        self._relay = Relay(membership.address)
        try:
            contacts = share(f"{name} relays", self._relay.contact)
        except BaseException:
            self._relay.close()
            raise
        self._relays = {ranks[0]: Contact(*contact) for ranks, contact in contacts}
        _open.add(self)

    @contextlib.contextmanager
    def use(self, ranks: tuple[int, ...]) -> Iterator[Link]:
        """Lends the link of these ranks, and forms it the first time."""
        with self._in_use:
            self._check_alive()
            if ranks not in self._links:
                self._add(ranks)
            yield self._links[ranks]

    def has_broken(self) -> bool:
        """Whether a back end has met an error in work that it had queued."""
        return any(_compat.has_broken(link.backend) for link in list(self._links.values()))

    def abort(self) -> None:
        """Ends what is running or queued, from any thread. Only the first call does anything."""
        if self._has_ended:
            return
        self._has_ended = True
        if notes := self._forming:
            notes.interrupt()
        abort_all([link.backend for link in list(self._links.values())])

    def close(self, failed: bool) -> None:
        if failed:
            self.abort()
        self._relay.close()
        if not self._in_use.acquire(timeout=_RETURN_S):
            return
        try:
            if not self._has_ended:
                self._has_ended = True
                backends = [link.backend for link in self._links.values()]
                _end([partial(_compat.shut_down, backends)])
            self._links.clear()
        finally:
            self._in_use.release()

    def _add(self, ranks: tuple[int, ...]) -> None:
        notes = Notes(self._relays[ranks[0]], str(ranks), self._timeout_s)
        with contextlib.closing(notes):
            self._forming = notes
            self._check_alive()
            link = self._links[ranks] = self._form(notes, ranks)
            self._check_alive()
            # Until all are through a first collective, a member may still need the notes.
            link.backend.allreduce(torch.zeros(1, dtype=torch.int32, device=link.device)).wait()

    def _check_alive(self) -> None:
        if self._has_ended:
            raise ConnectionError("the process groups have been closed")


def abort_all(backends: list[_compat.Backend]) -> None:
    """All at once, since aborting one of NCCL's waits for the kernels of the others."""
    _end([partial(_compat.abort, backend) for backend in backends])


def _end(calls: list[Callable[[], None]]) -> None:
    """Leaves behind those that don't return in time."""
    threads = []
    for call in calls:
        thread = threading.Thread(target=call, daemon=True)
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # Python 3.12 starts no thread in an exit handler.
            call()
    deadline = time.monotonic() + _END_S
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def _keep_for_good() -> None:
    """In a forked child, a destructor would wait for threads that only the parent has."""
    for links in _open:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(links))


_open: weakref.WeakSet[Links] = weakref.WeakSet()
os.register_at_fork(after_in_child=_keep_for_good)
