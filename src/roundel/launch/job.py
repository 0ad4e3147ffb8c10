"""What to run, and what came of it."""

import contextlib
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from roundel.core.rendezvous import MAX_RANKS


class LaunchError(ValueError):
    """The job can't start as it was asked for. The message is one line."""


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    size: int
    environ: Mapping[str, str] = field(repr=False)
    bind: bool = True
    prefixes: bool = True
    timestamps: bool = False
    output_dir: Path | None = None
    verbose: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.size <= MAX_RANKS:
            raise LaunchError(f"A host runs from 1 to {MAX_RANKS} processes, not {self.size}.")


@dataclass(frozen=True)
class Failure:
    """The first rank to fail. A negative `code` is the signal that killed it.

    `left_earlier` is a rank that went before it and was not seen to fail, which
    may well be the cause.
    """

    rank: int
    code: int
    host: str
    left_earlier: int | None
    last_errors: str

    def __str__(self) -> str:
        how = f"exited with status {self.code}"
        if self.code < 0:
            how = f"was killed by signal {-self.code}"
            with contextlib.suppress(ValueError):
                how = f"was killed by {signal.Signals(-self.code).name}"
        lines = [f"The job failed: rank {self.rank} on {self.host} {how}."]
        if self.left_earlier is not None:
            lines.append(
                f"Rank {self.left_earlier} had left the job before that. "
                "If others still needed it, that is the cause."
            )
        shell_code = self.code if self.code >= 0 else 128 - self.code
        return "\n".join([*lines, f"Process name: {self.rank}", f"Exit code: {shell_code}"])


@dataclass(frozen=True)
class Interruption:
    """The job was ended from outside. SIGPIPE means that the reader of its output went away."""

    signal: signal.Signals
