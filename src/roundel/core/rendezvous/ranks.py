"""Lists of ranks: checked, packed for a message, and named for a person."""

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

MAX_RANKS = 1 << 17
MAX_LOCAL_RANKS = 1024
_MOST_NAMED = 16  # An error shows this many items of a list.


def check_members(members: Iterable[Any] | None, rank: int, size: int) -> tuple[int, ...]:
    """The launcher ranks of the world that `rank` asks for. Raises ValueError for a bad list."""
    if members is None:
        return tuple(range(size))
    try:
        ranks = tuple(operator.index(member) for member in members)
    except TypeError:
        raise ValueError(f"init: comm must be a list of ranks, not {members!r}.") from None
    if strangers := [member for member in ranks if not 0 <= member < size]:
        raise ValueError(
            f"init: comm names rank {strangers[0]}, but the job has only {name_ranks(range(size))}."
        )
    if len(set(ranks)) < len(ranks):
        repeated, _ = Counter(ranks).most_common(1)[0]
        raise ValueError(f"init: comm names rank {repeated} more than once.")
    if rank not in ranks:
        raise ValueError(
            f"init: comm is [{name_some(ranks)}], which leaves out the caller, rank {rank}. "
            "Each rank must pass the list of the world that it belongs to."
        )
    return ranks


def pack(numbers: Iterable[int]) -> list[int]:
    """Runs of first, step and count, which keep block and cyclic orders short."""
    runs: list[int] = []
    for number in numbers:
        if runs and runs[-1] == 1:
            runs[-2:] = number - runs[-3], 2
        elif runs and number == runs[-3] + runs[-2] * runs[-1]:
            runs[-1] += 1
        else:
            runs += number, 0, 1
    return runs


def unpack(runs: Sequence[Any]) -> tuple[int, ...]:
    """Undoes `pack`. Raises ValueError for anything else, or for over MAX_RANKS numbers."""
    if any(type(each) is not int or abs(each) > MAX_RANKS for each in runs):
        raise ValueError("runs must be small whole numbers")
    if sum(map(abs, runs[2::3])) > MAX_RANKS:
        raise ValueError("the runs are too long")
    triples = zip(runs[::3], runs[1::3], runs[2::3], strict=True)
    return tuple(first + step * index for first, step, count in triples for index in range(count))


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    spans = []
    for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ("rank " if len(ordered) == 1 else "ranks ") + name_some(spans)


def name_some(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:_MOST_NAMED])) + (", ..." if items[_MOST_NAMED:] else "")
