"""What to run, and what came of it."""

import functools
import math
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from roundel.cluster.hosts import Host
from roundel.core.rendezvous import MAX_LOCAL_RANKS, MAX_RANKS
from roundel.core.rendezvous.ranks import name_ranks
from roundel.core.settings import Settings

NO_ELASTIC = "this release has no elastic mode"

_CONNECT_TIMEOUT_S = 30


class LaunchError(ValueError):
    """The job can't start as it was asked for."""


class HostError(RuntimeError):
    """A host can't be reached, lacks something, or was lost. The message names it."""


class Program(Protocol):
    """mpiexec or srun."""

    @property
    def name(self) -> str: ...

    @property
    def logs_in(self) -> bool:
        """Whether it reaches the hosts through ssh."""

    @property
    def rank_variables(self) -> Sequence[str]:
        """The first of these that a task has holds its rank."""

    def prepare(self, job: "Job", folder: Path, environ: dict[str, str]) -> list[str]:
        """The words before the tasks' command. May put files in `folder`, and change `environ`."""


@dataclass(frozen=True)
class Job:
    """`environ` is the launcher's, of which other hosts get a part. All ranks get `variables`.

    `call` is a pickled function for the ranks to read. A host's `slots` are its ranks. With no
    `program`, ranks on other hosts are started through ssh.
    """

    command: Sequence[str]
    environ: Mapping[str, str] = field(repr=False)
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    call: bytes | None = field(default=None, repr=False)
    hosts: Sequence[Host] = ()
    transport: str = "gloo"
    ranks_choose: bool = False  # Whether `init` may take another transport.
    program: Program | None = None
    ssh_port: int | None = None
    ssh_identity: str | None = None
    bind: bool = True
    prefixes: bool = True
    timestamps: bool = False
    output_dir: Path | None = None
    verbose: bool = False

    def __post_init__(self) -> None:
        most = max((host.slots for host in self.hosts), default=0)
        if most > MAX_LOCAL_RANKS:
            raise LaunchError(f"A host runs from 1 to {MAX_LOCAL_RANKS} processes, not {most}.")
        if self.size > MAX_RANKS:
            raise LaunchError(f"A job runs from 1 to {MAX_RANKS} processes, not {self.size}.")

    @functools.cached_property
    def size(self) -> int:
        return sum(host.slots for host in self.hosts)

    @property
    def full_environ(self) -> dict[str, str]:
        return {**self.environ, **self.variables}

    @functools.cached_property
    def settings(self) -> Settings:
        return Settings.read(self.full_environ)

    @property
    def connect_timeout_s(self) -> float:
        """Short enough for a failed connection to tell its cause before the start times out."""
        return min((self.settings.start_timeout_s or math.inf) * 0.75, _CONNECT_TIMEOUT_S)

    def layout(self) -> Iterator[tuple[Host, range]]:
        first = 0
        for host in self.hosts:
            yield host, range(first, first + host.slots)
            first += host.slots

    def ssh_options(self, identity: str | None) -> list[str]:
        words = ["-oBatchMode=yes", f"-oConnectTimeout={math.ceil(self.connect_timeout_s)}"]
        if self.ssh_port is not None:
            words += ["-p", str(self.ssh_port)]
        return words if identity is None else [*words, "-i", identity]


def identity_file(path: str | os.PathLike[str] | None) -> str | None:
    """ssh would only warn of a missing key, and then fail for another reason."""
    if path is None:
        return None
    file = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path's raises for ~nobody.
    if not os.access(file, os.R_OK):
        raise LaunchError(f"Can't read the ssh identity file {os.fspath(path)!r}.")
    return str(file)


@dataclass(frozen=True)
class Failure:
    """A failed job. `rank` is the one to blame, with its exit `code`; a stall has none.

    A negative `code` is the signal that killed it. `last_errors` ends its standard error.
    """

    why: str
    rank: int | None = None
    code: int = 1
    last_errors: str = ""

    @property
    def status(self) -> int:
        """As a shell would give it, and never 0."""
        return _as_status(self.code) or 1

    def __str__(self) -> str:
        lines = [f"The job failed: {self.why}"]
        if self.rank is not None:
            lines += [f"Process name: {self.rank}", f"Exit code: {_as_status(self.code)}"]
        return "\n".join(lines)


def _as_status(code: int) -> int:
    return code if code >= 0 else 128 - code


@dataclass(frozen=True)
class Interruption:
    """The job was ended from outside. SIGPIPE means that the reader of its output went away.

    `killed` are the ranks that had not ended when their grace time did.
    """

    signal: signal.Signals
    killed: Sequence[int] = ()

    def __str__(self) -> str:
        text = f"The job was ended by {self.signal.name}."
        if self.killed:
            text += f" The grace time ran out for {name_ranks(self.killed)}; see --grace-time."
        return text
