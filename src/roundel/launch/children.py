"""Runs processes on this host as children of a keeper."""

import contextlib
import errno
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from roundel.launch import keeper
from roundel.launch.job import LaunchError
from roundel.launch.starter import Exit, Finished


@dataclass(frozen=True)
class Child:
    """`stdout`, `stderr` and `fds` are descriptors; the last keep their numbers in the child."""

    rank: int
    stdout: int
    stderr: int
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    cpus: Sequence[int] = ()
    fds: Sequence[int] = ()


class Children:
    """One keeper. `notify` is called from a thread of its own."""

    def __init__(self, notify: Callable[[Exit | Finished], object]) -> None:
        self._notify = notify
        self._channel, self._keepers_end = socket.socketpair()
        self._channel.setblocking(True)
        self._keepers_end.setblocking(True)
        self._reports = self._channel.makefile("rb")
        self._keeper: subprocess.Popen[bytes] | None = None
        self._listener: threading.Thread | None = None
        self._running: dict[int, int] = {}  # Process ids, by rank.

    def start(
        self,
        command: Sequence[str],
        environ: Mapping[str, str],
        children: Sequence[Child],
        stdin: int | None = None,
        linger_s: float = 0,
        grace_s: float = 0,
    ) -> None:
        """Returns once all run, or raises LaunchError. Only rank 0 reads `stdin`.

        If this process dies, they get `linger_s` to end by themselves before they are stopped.
        After SIGINT or SIGTERM, they get `grace_s`.
        """
        plan = {
            "command": [spell(word) for word in command],
            "environ": spell_all(environ),
            "ranks": [vars(each) | {"variables": spell_all(each.variables)} for each in children],
            "linger_s": linger_s,
            "grace_s": grace_s,
        }
        fds = [fd for each in children for fd in (each.stdout, each.stderr, *each.fds)]
        with self._keepers_end as end:
            # In a session of its own, it survives whatever is aimed at the launcher's group.
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, str(end.fileno())],
                stdin=stdin,
                pass_fds=[end.fileno(), *fds],
                start_new_session=True,
            )
        self._channel.sendall(json.dumps(plan).encode() + b"\n", socket.MSG_NOSIGNAL)
        for _ in children:
            report = json.loads(self._reports.readline() or "{}")
            if "pid" not in report:
                raise LaunchError(_explain(command[0], report.get("errno", errno.ECHILD)))
            self._running[report["rank"]] = report["pid"]
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def stop(self) -> None:
        self._order(kind="stop")

    def kill(self, rank: int | None = None) -> None:
        self._order(kind="kill", rank=rank)

    def forward(self, number: int) -> None:
        self._order(kind="signal", number=number)

    def close(self) -> None:
        """Stops them, and returns when nothing is left of them."""
        self.stop()
        self._channel.shutdown(socket.SHUT_WR)
        if self._listener is not None:
            self._listener.join()
        self._reports.close()
        self._channel.close()
        self._keepers_end.close()
        if self._keeper is not None:
            self._keeper.wait()

    def _order(self, **order: object) -> None:
        with contextlib.suppress(ConnectionError):  # The keeper goes when the last process has.
            self._channel.sendall(json.dumps(order).encode() + b"\n", socket.MSG_NOSIGNAL)

    def _listen(self) -> None:
        with contextlib.suppress(ConnectionError):
            for report in map(json.loads, self._reports):
                del self._running[report["rank"]]
                self._notify(Exit(report["rank"], report["code"]))
        # Ranks are left only if the keeper was killed. They die with it; their children don't.
        for rank, pid in self._running.items():
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            self._notify(Exit(rank, -signal.SIGKILL))
        self._notify(Finished())


def spell(text: str) -> str:
    """The bytes of an argument or a variable as Latin-1, so that no locale can change them."""
    return os.fsencode(text).decode("latin-1")


def unspell(spelled: str) -> str:
    return os.fsdecode(spelled.encode("latin-1"))


def spell_all(variables: Mapping[str, str]) -> dict[str, str]:
    return {spell(name): spell(value) for name, value in variables.items()}


def unspell_all(variables: Mapping[str, str]) -> dict[str, str]:
    return {unspell(name): unspell(value) for name, value in variables.items()}


def _explain(program: str, code: int) -> str:
    reason = "command not found" if code == errno.ENOENT else os.strerror(code).lower()
    path = Path(program)
    if code == errno.ENOENT and " " in program and not os.path.lexists(path):
        reason += ". No shell reads the command, so leave out the quotes or put `sh -c` before it"
    elif program.endswith(".py"):
        reason += ". Put `python` before it"
    elif code == errno.ENOEXEC:
        reason += ". A script needs a first line such as #!/bin/sh"
    elif code == errno.EACCES and path.is_dir():
        reason = "it is a folder"
    elif code == errno.ENOENT and path.is_file():
        reason = "its interpreter is missing" if "/" in program else f"{reason}. Put ./ before it"
    return f"Can't run {program!r}: {reason}."
