"""Chooses a group's back end as the group makes its first exchange on devices.

That is the device's own if it passes a trial on every member, and otherwise Gloo, with a warning.
"""

import json
import os
from typing import Any

import torch
from torch import Tensor

from roundel.cluster.devices import visible_devices
from roundel.core.log import log
from roundel.core.rendezvous import Membership
from roundel.core.settings import Settings
from roundel.core.transports.deadline import within
from roundel.core.transports.torch_group import _compat
from roundel.core.transports.torch_group.gloo import form_gloo
from roundel.core.transports.torch_group.links import Link, abort_all
from roundel.core.transports.torch_group.relay import Notes

_SAMPLE_COUNT = 1 << 18
_PROBLEM_CHARACTERS = 1000


def form(
    accelerator: _compat.Accelerator,
    home: torch.device,
    membership: Membership,
    settings: Settings,
    notes: Notes,
    ranks: tuple[int, ...],
) -> Link:
    index, size = ranks.index(membership.rank), len(ranks)
    if size == 1:
        return Link(_Alone(), home, index, size)
    if _share_a_device(notes, index, size, _identity(accelerator, home, membership)):
        warning = (
            "several ranks use the same device, so their tensors go through host memory. "
            "Call hvd.use_device() after hvd.init() to give each rank its own."
        )
    else:
        trial = _Trial(accelerator, home, membership, notes, ranks)
        problem = trial.run(settings.start_timeout_s)
        if problem is None:
            return Link(trial.backends[0], home, index, size)
        warning = (
            f"{accelerator.library.upper()} failed its trial, so the tensors of these {size} ranks "
            f"go through host memory, which is much slower. {problem}"
        )
    if index == 0:
        log(settings, f"warning: {warning}", shown_up_to="ERROR")
    return form_gloo(notes, index, size, membership.address)


def hardware(index: int) -> str | None:
    """Tells a visible device from the others of its host. None if the machine doesn't say."""
    for each in visible_devices(os.environ)[index : index + 1]:
        if place := each.pci_address or each.uuid:
            return f"{place} {each.tile}"
    return None


def _identity(accelerator: _compat.Accelerator, home: torch.device, membership: Membership) -> str:
    index = home.index or 0
    uuid = getattr(accelerator.runtime.get_device_properties(index), "uuid", None)
    host = membership.host_of[membership.rank]
    return f"{host} {uuid} {hardware(index) or (index if uuid is None else None)}"


def _share_a_device(notes: Notes, index: int, size: int, identity: str) -> bool:
    notes.write(f"device {index}", identity.encode())
    if index == 0:
        identities = {notes.read(f"device {member}") for member in range(size)}
        notes.write("shared", b"yes" if len(identities) < size else b"")
    return bool(notes.read("shared"))


class _Trial:
    """Makes a communicator and checks a sum. When one member fails, the others would hang."""

    def __init__(
        self,
        accelerator: _compat.Accelerator,
        home: torch.device,
        membership: Membership,
        notes: Notes,
        ranks: tuple[int, ...],
    ) -> None:
        self.backends: list[_compat.Backend] = []  # One, once it is made.
        self._accelerator = accelerator
        self._home = home
        self._membership = membership
        self._notes = notes
        self._ranks = ranks
        self._index = ranks.index(membership.rank)

    def run(self, timeout_s: float) -> str | None:
        """Gives what went wrong, the same on all members."""
        problem: str | None = "interrupted"
        try:
            self._take_part(timeout_s)
            problem = self._verdict()
            return problem
        finally:
            if problem:
                abort_all(self.backends)

    def _take_part(self, timeout_s: float) -> None:
        notes, store = self._notes, None
        if self._index == 0:
            store = _compat.open_store(self._membership.address)
            notes.write("store", json.dumps([self._membership.address, store.port]).encode())
        place = json.loads(notes.read("store"))
        try:
            within(timeout_s, lambda: self._sum(store or _compat.join_store(*place)), self._check)
        except Exception as error:
            # The first problem is the cause of the others.
            if not notes.has("problem"):
                who = f"rank {self._membership.rank} ({self._membership.host})"
                text = str(error)[:_PROBLEM_CHARACTERS] or repr(error)
                notes.write("problem", f"On {who}: {text}".encode(errors="replace"))
        notes.write(f"tried {self._index}", b"")

    def _check(self) -> None:
        if self._notes.has("problem"):
            raise RuntimeError("Another member has failed.")

    def _sum(self, store: Any) -> None:
        runtime, size = self._accelerator.runtime, len(self._ranks)
        runtime.set_device(self._home)
        backend = _compat.make_device_backend(self._accelerator, store, self._index, self._ranks)
        self.backends.append(backend)
        # A kernel that hangs must not hold up the stream that Gloo's copies would use.
        with runtime.stream(runtime.Stream(self._home)):
            values = torch.full([_SAMPLE_COUNT], self._index + 1, device=self._home)
            backend.allreduce(values).wait()
            if (values.cpu() != size * (size + 1) // 2).any():
                raise ValueError("A sum came out wrong.")

    def _verdict(self) -> str | None:
        notes = self._notes
        if self._index == 0:
            for member in range(len(self._ranks)):
                notes.read(f"tried {member}")
            notes.write("verdict", notes.read("problem") if notes.has("problem") else b"")
        return notes.read("verdict").decode() or None


class _Alone:
    """The back end of one rank, for which a communicator would only cost time and memory."""

    def allreduce(self, *_: Any) -> "_Alone":
        return self

    def alltoall_base(self, result: Tensor, own: Tensor, *_: Any) -> "_Alone":
        result.copy_(own)
        return self

    def wait(self) -> None:
        pass

    broadcast = allreduce
    _allgather_base = _reduce_scatter_base = alltoall_base
