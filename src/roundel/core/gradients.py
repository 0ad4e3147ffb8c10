"""Rules that every optimizer and tape wrapper shares."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from roundel.core.reduction import Average

Variable = TypeVar("Variable")


def predivide_factors(op: int, gradient_predivide_factor: float) -> tuple[float, float]:
    """The prescale and postscale factors that split a mean's division around its sum."""
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average.")
    if not gradient_predivide_factor > 0:
        raise ValueError(
            f"gradient_predivide_factor must be above 0, not {gradient_predivide_factor!r}."
        )
    return 1 / gradient_predivide_factor, gradient_predivide_factor


def check_passes(backward_passes_per_step: int) -> None:
    if not backward_passes_per_step > 0:
        raise ValueError(
            f"backward_passes_per_step must be 1 or more, not {backward_passes_per_step!r}."
        )


class Grouping:
    """A wrapper's `groups` argument: which gradients are exchanged as one operation.

    `key` identifies a variable, and `is_variable` says what an explicit group may hold.
    """

    def __init__(
        self,
        groups: int | Sequence[Sequence[Any]] | None,
        num_groups: int,
        is_variable: Callable[[Any], bool],
        key: Callable[[Any], Hashable] = id,
    ) -> None:
        if num_groups:
            warnings.warn(
                "`num_groups` is deprecated: pass `groups`.", DeprecationWarning, stacklevel=3
            )
            groups = num_groups if groups is None else groups
        self.chosen = groups is not None
        self._key = key
        self._count = 0
        self._group_of: dict[Hashable, int] = {}
        if isinstance(groups, list | tuple):
            self._read_explicit(groups, is_variable)
        elif isinstance(groups, int) and groups > 0:
            self._count = groups
        elif groups is not None:
            raise ValueError(
                f"groups must be a number above 0 or a list of lists of variables, not {groups!r}."
            )

    def split(self, variables: Sequence[Variable]) -> list[list[int]]:
        """The indices of `variables`, by group. What no group names is in a group of its own."""
        total = len(variables)
        if self._count:
            count = min(self._count, total)
            return [list(range(n * total // count, (n + 1) * total // count)) for n in range(count)]
        groups: dict[int, list[int]] = {}
        for index, variable in enumerate(variables):
            groups.setdefault(self._group_of.get(self._key(variable), ~index), []).append(index)
        return list(groups.values())

    def _read_explicit(self, groups: Sequence[Any], is_variable: Callable[[Any], bool]) -> None:
        for number, group in enumerate(groups):
            if not isinstance(group, list | tuple) or not all(map(is_variable, group)):
                raise ValueError(f"groups[{number}] must be a list of variables.")
            for variable in group:
                if self._key(variable) in self._group_of:
                    raise ValueError(f"groups[{number}] repeats a variable.")
                self._group_of[self._key(variable)] = number
