"""What the supervisor needs from a way to start ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class RankPlan:
    """`variables` go on top of the job's environment. No `cpus` means no binding."""

    rank: int
    variables: Mapping[str, str] = field(repr=False)
    cpus: Sequence[int]
    stdout: int
    stderr: int


@dataclass(frozen=True)
class Exit:
    """A rank has ended. A negative `code` is the signal that killed it."""

    rank: int
    code: int


class Finished:
    """No process of the job is left. Every rank's `Exit` came before."""


Notify = Callable[[Exit | Finished], None]


class Starter(Protocol):
    def start(
        self,
        command: Sequence[str],
        environ: Mapping[str, str],
        ranks: Sequence[RankPlan],
        notify: Notify,
    ) -> None:
        """Returns once all ranks run, or raises LaunchError. Calls `notify` from any thread."""

    def stop(self) -> None:
        """Asks every process of the job to end, and kills those that take too long."""

    def kill(self) -> None:
        """Kills every process of the job now."""

    def close(self) -> None:
        """Stops the job, and returns when nothing is left of it."""
