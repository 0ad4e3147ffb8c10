"""Slurm's short forms for lists: `n[006,011-012]` of hosts, and `2(x3),1` of counts."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import TypeVar

from roundel.cluster.hosts import MAX_HOSTS, quote, read_slots

_Item = TypeVar("_Item")

_ENTRY = re.compile(r"(?:[^\[\],\s]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_COUNT = re.compile(r"([0-9]+)(?:\(x([0-9]{1,9})\))?")
_MAX_NAME = 253
_TOO_MANY = f"stands for more than the limit of {MAX_HOSTS} hosts."


def expand_hosts(text: str) -> list[str]:
    """The names in order, as `scontrol show hostnames` gives them. Raises ValueError."""
    if re.search(r"[\[\]]", _BRACKETS.sub("", text)):
        raise ValueError(f"The brackets in {quote(text)} don't pair up.")
    names: list[str] = []
    for entry in _ENTRY.findall(text):
        parts = _BRACKETS.split(entry)
        words, brackets = parts[::2], [_ranges(each) for each in parts[1::2]]
        if sum(map(len, words)) + sum(max(w for _, w in each) for each in brackets) > _MAX_NAME:
            raise ValueError(f"{quote(entry)} is longer than a host name can be.")
        count = math.prod(sum(len(numbers) for numbers, _ in each) for each in brackets)
        if len(names) + count > MAX_HOSTS:
            raise ValueError(f"{quote(text)} {_TOO_MANY}")
        choices = [[f"{n:0{w}}" for numbers, w in each for n in numbers] for each in brackets]
        # Slurm's order: the last bracket turns fastest, then the first, then the second.
        for chosen in itertools.product(*_turned(choices)):
            names.append(words[0] + "".join(map(str.__add__, _turned(chosen), words[1:])))
    return names


def _turned(items: Sequence[_Item]) -> list[_Item]:
    return [*reversed(items[:-1]), *items[-1:]]


def _ranges(text: str) -> list[tuple[range, int]]:
    """The numbers within one pair of brackets, with the width to which they are padded."""
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{quote(f'[{text}]')} must look like [1-4,7], with rising numbers.")
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges


def expand_counts(text: str) -> list[int]:
    """One count for each host: `2(x3),1` is 2, 2, 2, 1. Raises ValueError."""
    counts: list[int] = []
    for part in text.split(","):
        match = _COUNT.fullmatch(part.strip())
        if match is None:
            raise ValueError(f"Counts must look like 2(x3),1, not {quote(text)}.")
        repeats = int(match[2] or 1)
        if len(counts) + repeats > MAX_HOSTS:
            raise ValueError(f"{quote(text)} {_TOO_MANY}")
        counts += [read_slots(match[1])] * repeats
    return counts
