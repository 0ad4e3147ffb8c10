"""Reducing an optimizer's gradients while the backward pass is still running."""

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from roundel.core import lifecycle, world
from roundel.core.compression import Compressor, NoneCompressor
from roundel.core.errors import HorovodInternalError
from roundel.core.gradients import Grouping
from roundel.core.handles import Pending
from roundel.core.operations import Kind
from roundel.core.process_set import has_peers
from roundel.core.reduction import Max
from roundel.torch._collectives import (
    Call,
    Started,
    begin_in_place,
    begin_sparse,
    empty_sparse_like,
    finish,
    is_differentiable,
)
from roundel.torch._compat import unchanged_test, uncompiled
from roundel.torch._plain import start_allreduce_in_place
from roundel.torch._shared_gradients import Residence

# What a rank has for a parameter. The ranks agree on the highest. _SPARSE + n has n sparse axes.
# _SETTLED needs no exchange: the parameter is frozen, or another step has reduced its gradient.
_SETTLED, _ABSENT, _SPARSE, _DENSE = 0, 1, 2, 255

# By the parameter's id. The newest wrapper has the only hook, so no gradient is reduced twice.
_owners: "weakref.WeakValueDictionary[int, GradientExchange]" = weakref.WeakValueDictionary()
# How many parameters with a hook have each name, for each kind of operation.
_namesakes: Counter[tuple[Kind, str]] = Counter()
# The agreements that nobody has waited for, by process set and name.
_unheard: dict[tuple[int | None, str], Pending] = {}


@dataclass(eq=False)
class Slot:
    """One parameter."""

    parameter: Tensor
    name: str
    kind: Kind
    without_gradient: int  # What to report when backward hasn't reached it.
    passes: int = 0
    hook: Any = None
    is_last_result: Callable[[Tensor | None], bool] = lambda gradient: False
    residence: Residence = field(default_factory=Residence)

    def __del__(self) -> None:
        self.unhook()

    def unhook(self) -> None:
        if self.hook is not None:
            self.hook.remove()
            self.hook = None
            _namesakes[self.kind, self.name] -= 1


@dataclass(eq=False)
class Bucket:
    """Parameters whose dense gradients travel as one operation."""

    slots: list[Slot]
    ready: int = 0


@dataclass
class Transfer:
    """An operation in flight."""

    slots: Sequence[Slot]
    started: Started
    contexts: list[Any] = field(default_factory=list)  # The compressor's, for dense gradients.


class GradientExchange:
    """A dense gradient starts from its parameter's hook, and `synchronize` does the rest.

    A rank without a gradient can't tell whether the others' is dense or sparse, or whether they
    have none either. So `synchronize` first agrees on that, in one small allreduce. A rank whose
    gradients are all dense knows the outcome and doesn't wait for it, so that, as in Horovod, its
    step needs only the others' backward passes.
    """

    def __init__(
        self,
        call: Call,
        compression: Compressor,
        grouping: Grouping,
        passes: int,
        sparse_as_dense: bool,
        expects_sparse: bool,
        active: bool,
    ) -> None:
        self.passes = passes
        self._active = active  # An idle exchange still takes the parameters from older wrappers.
        self._call = call
        self._compression = compression
        self._grouping = grouping
        self._sparse_as_dense = sparse_as_dense
        self._without_gradient = _SPARSE + 1 if expects_sparse else _ABSENT
        self._slots: dict[int, Slot] = {}
        self._bucket_of: dict[Slot, Bucket] = {}
        self._transfers: dict[Bucket | Slot, Transfer] = {}
        self._lock = threading.Lock()  # Each device runs its backward pass on its own thread.
        self.has_new_gradients = False
        self._last_caller: int | None = None  # The id of the exchange that last had this one run.

    def track(self, parameters: Sequence[Tensor], names: dict[Tensor, str]) -> None:
        """Follows the optimizer's parameters as they are now."""
        current = {id(p): p for p in parameters if not is_lazy(p) and is_differentiable(p)}
        if current.keys() == self._slots.keys():
            return
        for key in self._slots.keys() - current.keys():
            removed = self._slots.pop(key)
            removed.unhook()
            del self._bucket_of[removed]
            if _owners.get(key) is self:
                del _owners[key]
        added = [
            Slot(parameter, names[parameter], self._call.kind, self._without_gradient)
            for key, parameter in current.items()
            if key not in self._slots
        ]
        # Groups are laid out once, so that they are the same on a rank that has missed steps.
        grouped = [] if self._bucket_of else [s for s in added if s.parameter.requires_grad]
        for indices in self._grouping.split([slot.parameter for slot in grouped]):
            bucket = Bucket([grouped[index] for index in indices])
            self._bucket_of.update(dict.fromkeys(bucket.slots, bucket))
        for slot in added:
            self._slots[id(slot.parameter)] = slot
            self._bucket_of.setdefault(slot, Bucket([slot]))
            self._take_over(slot)

    def synchronize(self) -> None:
        """Starts what hasn't started, waits, and leaves the results in `.grad`."""
        if not self._slots or not self._has_work():
            return
        for owner in self._other_owners():
            owner._reduce_for(self)
        self._reduce_for(self)

    def _reduce_for(self, caller: "GradientExchange") -> None:
        try:
            layouts = self._agree_on_layouts(self._own_layouts(caller))
            with torch.no_grad():
                self._start_the_rest(layouts)
                self._wait_for_all()
                for transfer in self._transfers.values():
                    self._store(transfer, layouts)
        finally:
            self._reset()
        self._remember_results(caller)

    def _remember_results(self, caller: "GradientExchange | None") -> None:
        """`caller` is None if the results are not in `.grad`."""
        self._last_caller = None if caller is None else id(caller)
        for slot in self._slots.values():
            if slot.parameter.grad is not None:
                slot.is_last_result = unchanged_test(slot.parameter.grad)

    def discard(self) -> None:
        """Forgets the backward passes since the last `synchronize`."""
        self._wait_for_all()
        self._reset()

    def _has_work(self) -> bool:
        return self._active and has_peers(self._call.process_set)

    def _take_over(self, slot: Slot) -> None:
        parameter = slot.parameter
        previous = _owners.get(id(parameter))
        if previous is not None:
            previous.discard()
            previous._slots[id(parameter)].unhook()
        _owners[id(parameter)] = self
        # Only a trainable tensor takes a hook, but it keeps the hook while frozen.
        was_trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        hook = functools.partial(_after_accumulation, weakref.ref(self))
        slot.hook = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
        parameter.requires_grad_(was_trainable)
        _namesakes[slot.kind, slot.name] += 1

    def _other_owners(self) -> Iterable["GradientExchange"]:
        """The newer wrappers that reduce some of these parameters. Takes back a dead one's."""
        owners: dict[GradientExchange, None] = {}
        for key, slot in self._slots.items():
            if slot.hook is None:
                owner = _owners.get(key)
                if owner is None:
                    self._take_over(slot)
                else:
                    owners[owner] = None
        return owners

    def _count_pass(self, parameter: Tensor) -> None:
        if not self.has_new_gradients and (world.current is None or not self._has_work()):
            return
        slot = self._slots[id(parameter)]
        if slot.passes >= self.passes:
            raise AssertionError(
                f'The gradient of "{slot.name}" was computed more than backward_passes_per_step '
                f"({self.passes}) times before step(). Raise backward_passes_per_step to "
                "accumulate gradients."
            )
        self.has_new_gradients = True
        slot.passes += 1
        gradient = parameter.grad
        if slot.passes < self.passes or gradient is None or gradient.is_sparse:
            return
        bucket = self._bucket_of[slot]
        with self._lock:
            bucket.ready += 1
            # Optimizers that share a name take turns in `synchronize`, or they could be mixed up.
            first = bucket.slots[0]
            if bucket.ready == len(bucket.slots) and _namesakes[first.kind, first.name] == 1:
                self._start_dense(bucket, bucket.slots)

    def _layout(self, slot: Slot) -> int:
        gradient = slot.parameter.grad
        if slot.hook is None:
            return _SETTLED
        if self._bucket_of[slot] in self._transfers:
            return _DENSE
        if gradient is not None:
            return _SPARSE + gradient.sparse_dim() if gradient.is_sparse else _DENSE
        return slot.without_gradient if slot.parameter.requires_grad else _SETTLED

    def _own_layouts(self, caller: "GradientExchange") -> list[int]:
        settled = self._reduced_for_others(caller)
        return [_SETTLED if s in settled else self._layout(s) for s in self._slots.values()]

    def _reduced_for_others(self, caller: "GradientExchange") -> set[Slot]:
        """What a wrapper that shares parameters has just had reduced must not be summed again."""
        if self._last_caller in (None, id(caller)) or self.has_new_gradients:
            return set()
        return {s for s in self._slots.values() if s.is_last_result(s.parameter.grad)}

    def _agree_on_layouts(self, own: list[int]) -> dict[Slot, int]:
        slots = list(self._slots.values())
        name, process_set = f"gradients from {slots[0].name}", self._call.process_set
        key = process_set.process_set_id, name
        if key in _unheard:
            _unheard.pop(key).wait()
        layouts = torch.frombuffer(bytearray(own), dtype=torch.uint8)
        call = Call(Kind.ALLREDUCE, name, process_set, Max)
        if min(own) < _DENSE:
            begin_in_place(call, [layouts], wait=True)
            return dict(zip(slots, layouts.tolist(), strict=True))
        # The others may have finished and left. If that matters, the gradients fail too.
        with contextlib.suppress(HorovodInternalError):
            _unheard[key], _ = begin_in_place(call, [layouts])
        return dict.fromkeys(slots, _DENSE)

    def _start_the_rest(self, layouts: dict[Slot, int]) -> None:
        dense: dict[Bucket, list[Slot]] = {}
        for slot, layout in layouts.items():
            if _SPARSE <= layout < _DENSE:
                slot.without_gradient = layout
                if not self._sparse_as_dense:
                    self._start_sparse(slot, layout - _SPARSE)
                    continue
            if layout != _SETTLED and self._bucket_of[slot] not in self._transfers:
                dense.setdefault(self._bucket_of[slot], []).append(slot)
        for bucket, slots in dense.items():
            self._start_dense(bucket, slots)

    def _start_dense(self, bucket: Bucket, slots: Sequence[Slot]) -> None:
        gradients = [dense_gradient(slot.parameter) for slot in slots]
        if self._compression is NoneCompressor:
            for slot, gradient in zip(slots, gradients, strict=True):
                slot.residence.settle(gradient)
            call = self._call
            if (
                len(slots) == 1
                and not call.is_scaled
                and (
                    operation := start_allreduce_in_place(
                        gradient, slot.name, call.process_set, call.op
                    )
                )
            ):
                self._transfers[bucket] = Transfer(slots, (operation, gradients.copy), [])
                return
        compressed = list(map(self._compression.compress, gradients))
        grouped = len(slots) > 1
        labels = [slot.name for slot in slots] if grouped else []
        call = self._call._replace(name=slots[0].name, grouped=grouped, labels=labels)
        started = begin_in_place(call, [tensor for tensor, _ in compressed])
        self._transfers[bucket] = Transfer(slots, started, [ctx for _, ctx in compressed])

    def _start_sparse(self, slot: Slot, sparse_axes: int) -> None:
        gradient = slot.parameter.grad
        if gradient is None:
            gradient = empty_sparse_like(slot.parameter, sparse_axes)
        started = begin_sparse(gradient, slot.name, self._call.op, self._call.process_set)
        self._transfers[slot] = Transfer([slot], started)

    def _wait_for_all(self) -> None:
        # One failure must not leave the others writing to gradients, with their names taken.
        for transfer in self._transfers.values():
            with contextlib.suppress(HorovodInternalError):
                transfer.started[0].wait()

    def _store(self, transfer: Transfer, layouts: dict[Slot, int]) -> None:
        results = finish(transfer.started)
        if transfer.contexts:
            results = list(map(self._compression.decompress, results, transfer.contexts))
        for slot, result in zip(transfer.slots, results, strict=True):
            gradient, layout = slot.parameter.grad, layouts.get(slot, _DENSE)
            if result is gradient:
                continue
            if _SPARSE <= layout < _DENSE:
                slot.parameter.grad = (
                    result if result.is_sparse else result.to_sparse(layout - _SPARSE)
                )
            else:
                slot.parameter.grad = dense_gradient(slot.parameter).copy_(result)

    def _reset(self) -> None:
        self._transfers = {}
        self.has_new_gradients = False
        for slot, bucket in self._bucket_of.items():
            slot.passes = bucket.ready = 0


def _forget_world() -> None:
    """What was started in this world means nothing in the next, also to an untracked optimizer."""
    _unheard.clear()
    for exchange in set(_owners.values()):
        exchange._reset()


lifecycle.before_shutdown.append(_forget_world)


@uncompiled
def _after_accumulation(exchange: "weakref.ref[GradientExchange]", parameter: Tensor) -> None:
    if (alive := exchange()) is not None:
        alive._count_pass(parameter)


def dense_gradient(parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    if gradient is None:
        return torch.zeros_like(parameter)
    return torch.zeros_like(parameter).add_(gradient) if gradient.is_sparse else gradient
