"""The parent of a host's ranks, which sees to it that no process of the job outlives the job.

It is a process of its own so that it can clean up after a launcher that was killed. It adopts
orphans, so even a daemon stays its descendant. It runs as a script, on the standard library alone.

Its argument is a socket. From there it reads the plan, as a line of JSON, and there it reports, in
lines of JSON. Once it has reported on the start, it takes single bytes as orders: STOP, which the
end of the stream also means after the plan's `linger_s`, or KILL.
"""

import contextlib
import ctypes
import functools
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any

STOP, KILL = b"s", b"k"
GRACE_S = 5.0  # From SIGTERM to SIGKILL.
_KILL_AGAIN_S = 0.05
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

_libc = ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


class _Keeper:
    def __init__(self, channel: int) -> None:
        self._channel = channel
        self._ranks: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}  # By process id.
        self._linger_s = 0.0
        self._stop_at: float | None = None
        self._kill_at: float | None = None
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The launcher's thread may block some.

    def start(self, plan: dict[str, Any]) -> None:
        self._linger_s = plan["linger_s"]
        command = [_bytes(word) for word in plan["command"]]
        for each in plan["ranks"]:
            environ = plan["environ"] | each["variables"]
            try:
                process = subprocess.Popen(
                    command,
                    env={_bytes(name): _bytes(value) for name, value in environ.items()},
                    stdin=None if each["rank"] == 0 else subprocess.DEVNULL,
                    stdout=each["stdout"],
                    stderr=each["stderr"],
                    pass_fds=each["fds"],
                    preexec_fn=functools.partial(_prepare_rank, each["cpus"]),
                )
            except OSError as error:
                self._report(errno=error.errno)
                self._stop()
                return
            for fd in {each["stdout"], each["stderr"]}:
                os.close(fd)
            self._ranks[process.pid] = (each["rank"], process)
            self._report(rank=each["rank"], pid=process.pid)
        for fd in {fd for each in plan["ranks"] for fd in each["fds"]}:
            os.close(fd)

    def watch(self) -> None:
        """Returns when no descendant is left."""
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        poller.register(self._signals, select.POLLIN)
        while self._reap():
            timeout_ms = None
            if self._stop_at is not None:
                timeout_ms = (self._stop_at - time.monotonic()) * 1000
                if timeout_ms <= 0:
                    self._stop()
            if self._kill_at is not None:
                left_s = self._kill_at - time.monotonic()
                if left_s <= 0:
                    _signal_descendants(signal.SIGKILL)  # Again and again, for they may fork.
                timeout_ms = max(left_s, _KILL_AGAIN_S) * 1000
            for fd, _ in poller.poll(timeout_ms):
                try:
                    data = os.read(fd, 4096)
                except ConnectionError:
                    data = b""
                if not data:
                    poller.unregister(fd)
                if fd == self._channel and KILL in data:
                    self._kill_at = 0
                elif not data:
                    self._stop_at = time.monotonic() + self._linger_s
                elif fd == self._channel or set(data) != {signal.SIGCHLD}:
                    self._stop()

    def _stop(self) -> None:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + GRACE_S
            _signal_descendants(signal.SIGTERM, signal.SIGCONT)

    def _reap(self) -> bool:
        """Reports the ranks that have ended, and tells whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._ranks:
                rank, process = self._ranks.pop(pid)
                process.returncode = os.waitstatus_to_exitcode(status)
                self._report(rank=rank, code=process.returncode)

    def _report(self, **news: int | None) -> None:
        with contextlib.suppress(ConnectionError):
            os.write(self._channel, json.dumps(news).encode() + b"\n")


def _bytes(text: str) -> bytes:
    """The plan spells bytes in Latin-1, so that they arrive unchanged in every locale."""
    return text.encode("latin-1")


def _prepare_rank(cpus: list[int]) -> None:
    os.setpgid(0, 0)  # A script's `kill 0` then reaches its own rank alone.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if cpus:
        with contextlib.suppress(OSError):  # Some sandboxes forbid it; the rank runs unbound.
            os.sched_setaffinity(0, cpus)


def _signal_descendants(*numbers: int) -> None:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    family = children.pop(os.getpid(), [])
    for pid in family:
        family.extend(children.pop(pid, []))
        for number in numbers:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


def _main(channel: int) -> None:
    plan = b""
    while not plan.endswith(b"\n"):
        if not (part := os.read(channel, 1 << 20)):
            return
        plan += part
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    keeper = _Keeper(channel)
    keeper.start(json.loads(plan))
    keeper.watch()


if __name__ == "__main__":
    _main(int(sys.argv[1]))
