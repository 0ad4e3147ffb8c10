"""Joining and leaving a job, and changing its process sets."""

import atexit
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from roundel.core import rendezvous, world
from roundel.core.engine import start_engine
from roundel.core.objects import allgather_object
from roundel.core.operations import Kind, start
from roundel.core.process_set import (
    ProcessSet,
    checked_set,
    global_process_set,
    is_communicator,
    registered,
)
from roundel.core.settings import Settings

_lock = threading.RLock()
_added: list[ProcessSet] = []

# Lets a framework that queues its work finish the operations that the user has already called.
before_shutdown: list[Callable[[], None]] = []


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Joins the job. Every rank calls it, and calling it again does nothing.

    `comm` lists the launcher's ranks that form this world; the default is all of them.
    `process_sets` get the ids 1, 2, ... Without a launcher, the process is a job of one.
    """
    with _lock:
        if world.current is not None:
            return
        members = _members(comm)
        static_sets = _static_sets(process_sets)
        world.current = _connect(members, Settings.read())
        # Exit handlers run in reverse, so this precedes those of the frameworks imported so far.
        atexit.unregister(shutdown)
        atexit.register(shutdown)
        try:
            _set_up(world.current, static_sets)
        except BaseException:
            shutdown()
            raise


def shutdown() -> None:
    """Leaves the job, which fails the operations that are pending or come later on every rank."""
    try:
        for finish in before_shutdown:
            finish()
    finally:
        _leave()


def _leave() -> None:
    with _lock:
        job, world.current = world.current, None
        if job is None:
            return
        # In this order, so that the launcher sees who left first before the others can fail.
        job.membership.close()
        job.engine.shutdown()
        registered.clear()
        while _added:
            _added.pop().process_set_id = None


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set and returns it. Every rank calls it, also those outside the set."""
    world.require()
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    ranks = _ranks(process_set)
    process_set.process_set_id = start(Kind.ADD_PROCESS_SET, numbers=ranks, wait=True).value
    registered[process_set.process_set_id] = ranks
    _added.append(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Undoes `add_process_set`, on every rank. False for the global or an unregistered set."""
    world.require()
    process_set_id = checked_set(process_set).process_set_id
    if not process_set_id or process_set_id not in registered:
        return False
    start(Kind.REMOVE_PROCESS_SET, numbers=[process_set_id], wait=True)
    del registered[process_set_id]
    process_set.process_set_id = None
    if process_set in _added:
        _added.remove(process_set)
    return True


def _members(comm: Any) -> Sequence[int] | None:
    if is_communicator(comm):
        raise ValueError("MPI is not available in this release. Pass a list of ranks as `comm`.")
    if comm is not None and not isinstance(comm, list | tuple | range):
        raise ValueError(f"comm must be a list of ranks, not {comm!r}.")
    return comm or None


def _static_sets(process_sets: Any) -> list[ProcessSet]:
    # Sets can always be added later, so "dynamic" asks for nothing.
    if process_sets is None or str(process_sets).lower() == "dynamic":
        return []
    sets: list[Any] = list(process_sets) if isinstance(process_sets, Iterable) else [None]
    if not all(isinstance(each, ProcessSet) for each in sets):
        raise ValueError(
            f'process_sets must be a list of ProcessSet or "dynamic", not {process_sets!r}.'
        )
    return sets


def _ranks(process_set: ProcessSet) -> list[int]:
    if process_set.ranks is None:
        raise NotImplementedError(
            "A process set from a communicator needs MPI, which is not available in this release. "
            "Build it from a list of ranks."
        )
    return sorted(process_set.ranks)


def _connect(members: Sequence[int] | None, settings: Settings) -> world.World:
    membership = rendezvous.connect(members, settings.start_timeout_s)
    try:
        engine = start_engine(membership, settings)
    except BaseException:
        membership.close()
        raise
    return world.World(engine, membership, settings)


def _set_up(job: world.World, static_sets: list[ProcessSet]) -> None:
    registered[0] = list(range(job.membership.size))
    global_process_set.ranks = list(registered[0])
    asked = allgather_object([_ranks(each) for each in static_sets], name="process sets of init")
    for rank, theirs in enumerate(asked):
        if theirs != asked[0]:
            raise ValueError(
                f"init: the process sets differ. Rank 0 passed {asked[0]}; rank {rank} passed "
                f"{theirs}. Every rank must pass the same sets in the same order."
            )
    for process_set in static_sets:
        add_process_set(process_set)
    if job.settings.timeline:
        path = os.fsencode(job.settings.timeline)
        job.engine.start_timeline(path, job.settings.timeline_marks_cycles)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
