"""The process sets that are passed to `init`, on which all ranks must agree."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from roundel.core import mpi
from roundel.core.process_set import ProcessSet
from roundel.core.rendezvous.ranks import name_ranks
from roundel.core.sharing import share

_LONGEST_TEXT = 200


def checked(process_sets: Any, comm: Any) -> list[ProcessSet]:
    """`comm` is the communicator that was passed to `init`, or None."""
    # Sets can always be added later, so "dynamic" asks for nothing.
    if process_sets is None or str(process_sets).lower() == "dynamic":
        return []
    sets: list[Any] = list(process_sets) if isinstance(process_sets, Iterable) else [None]
    if not all(isinstance(each, ProcessSet) for each in sets):
        raise ValueError(
            f'process_sets must be a list of ProcessSet or "dynamic", not {process_sets!r}.'
        )
    if comm is None and any(each.mpi_comm is not None for each in sets):
        raise NotImplementedError(
            "init: a process set from a communicator needs a communicator as `comm` too, as in "
            "init(comm=MPI.COMM_WORLD, process_sets=[...])."
        )
    return sets


def agreed(sets: Sequence[ProcessSet], comm: Any, rank: int) -> list[ProcessSet]:
    """A collective that gives the sets to register, in the order of their ids."""
    asked = [each.ranks if each.mpi_comm is None else "a communicator" for each in sets]
    first, *others = share("process sets", _abridged(asked))
    if others:
        ranks, theirs = others[0]
        raise ValueError(
            f"init: the process sets differ. Rank 0 passed {first[1]}; rank {ranks[0]} passed "
            f"{theirs}. Every rank must pass the same sets in the same order."
        )
    return [
        part
        for each in sets
        for part in ([each] if each.mpi_comm is None else _parts(each, comm, rank))
    ]


def _parts(mine: ProcessSet, comm: Any, rank: int) -> list[ProcessSet]:
    """After a `Split`, ranks hold different communicators, or COMM_NULL. Each becomes a set."""
    members = _abridged(mpi.ranks_within(mine.mpi_comm, comm)) if mine.mpi_comm else None
    found = [(ranks, text) for ranks, text in share("communicator", members) if text]
    for ranks, text in found:
        if text != _abridged(sorted(ranks)):
            raise ValueError(
                f"init: {name_ranks(ranks)} passed a process set from a communicator of the ranks "
                f"{text}. All of its processes must be in `comm`, and must pass it."
            )
    parts = []
    for ranks, _ in found:
        parts.append(mine if rank in ranks or len(found) == 1 else ProcessSet([]))
        parts[-1].ranks = sorted(ranks)
    return parts


def _abridged(value: object) -> str:
    """A text that is short enough to share, and differs if the values do."""
    text = str(value)
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}... (digest {hashlib.sha256(text.encode()).hexdigest()[:16]})"
