"""Carries the ranks' output to the launcher's own streams, and to files."""

import codecs
import contextlib
import math
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TextIO

from roundel.launch.job import Job, LaunchError
from roundel.launch.lines import Merger, Source

_STREAMS = ("stdout", "stderr")
_READ_BYTES = 1 << 16
_TAIL_BYTES, _TAIL_LINES = 8192, 40


class _Sink:
    """A descriptor or a text stream. Once it fails, it drops what it is given."""

    def __init__(self, target: int | TextIO | None, on_error: Callable[[Exception], None]) -> None:
        self._target = target
        self._on_error = on_error
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: bytes) -> None:
        try:
            if isinstance(self._target, int):
                _write_all(self._target, data)
            elif self._target is not None:
                self._target.write(self._decoder.decode(data))
                self._target.flush()
        except (OSError, ValueError) as error:
            self._target = None
            self._on_error(error)


@dataclass
class _Pipe:
    source: Source
    merger: Merger
    copy: _Sink
    tail: bytes = b""


class Output:
    """Forwards on a thread of its own, so that a slow reader holds up nothing but the output."""

    def __init__(self, job: Job, on_closed_pipe: Callable[[], None]) -> None:
        self._job = job
        self._on_closed_pipe = on_closed_pipe
        self._sinks = {name: _Sink(_own_stream(name), self._failed) for name in _STREAMS}
        first = Merger(job.timestamps)
        second = first if _streams_share_a_file() else Merger(job.timestamps)
        self._mergers = {"stdout": first, "stderr": second}
        self._pipes: dict[int, _Pipe] = {}  # By the descriptor that is read.
        self._errors: dict[int, _Pipe] = {}  # By rank.
        self._write_ends: list[int] = []
        self._fds = contextlib.ExitStack()
        self._thread = threading.Thread(target=self._forward, name="roundel-output", daemon=True)
        self._last_call = False
        self._wake_read, self._wake_write = os.pipe()

    def open(self, rank: int, stream: str) -> int:
        """A descriptor for the rank to write to. It is valid until `start`."""
        copy = _Sink(self._open_copy(rank, stream), self._failed)
        read_end, write_end = os.pipe()
        self._fds.callback(os.close, read_end)
        self._write_ends.append(write_end)
        prefix = f"[{rank}]<{stream}>:" if self._job.prefixes else ""
        source = Source(prefix.encode(), self._sinks[stream].write)
        self._pipes[read_end] = _Pipe(source, self._mergers[stream], copy)
        if stream == "stderr":
            self._errors[rank] = self._pipes[read_end]
        return write_end

    def start(self) -> None:
        while self._write_ends:
            os.close(self._write_ends.pop())
        self._thread.start()

    def say(self, text: str) -> None:
        """A line of the launcher's own. Only for use while no rank's output flows."""
        self._sinks["stderr"].write(f"roundel: {text}\n".encode(errors="backslashreplace"))

    def wait(self, timeout_s: float) -> bool:
        """Tells whether all output is through."""
        if self._thread.is_alive():
            self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def finish(self) -> None:
        """Takes only what has been written by now, even if a process outside the job has a pipe."""
        self._last_call = True
        os.write(self._wake_write, b".")

    def last_errors(self, rank: int) -> str:
        lines = self._errors[rank].tail.decode(errors="replace").splitlines()
        return "\n".join(lines[-_TAIL_LINES:])

    def close(self) -> None:
        if not self._thread.is_alive():  # Else it is stuck in a write, and still needs them.
            for fd in (*self._write_ends, self._wake_read, self._wake_write):
                os.close(fd)
            self._fds.close()

    def _open_copy(self, rank: int, stream: str) -> int | None:
        if self._job.output_dir is None:
            return None
        folder = self._job.output_dir / f"rank.{rank:0{len(str(self._job.size - 1))}}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            fd = os.open(folder / stream, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        except OSError as error:
            raise LaunchError(f"Can't write output to {str(folder)!r}: {error.strerror}.") from None
        self._fds.callback(os.close, fd)
        return fd

    def _failed(self, error: Exception) -> None:
        if isinstance(error, BrokenPipeError):
            self._on_closed_pipe()
        else:  # A full disk is no reason to lose the training too.
            self.say(f"Some output is being dropped: {error}.")

    def _forward(self) -> None:
        poller = select.poll()
        for fd in (*self._pipes, self._wake_read):
            poller.register(fd, select.POLLIN)
        mergers = set(self._mergers.values())
        due = math.inf
        while self._pipes:
            last_call = self._last_call
            timeout_ms = None if due == math.inf else max(0, due - time.monotonic()) * 1000
            ready = {fd for fd, _ in poller.poll(timeout_ms)} - {self._wake_read}
            now = time.monotonic()
            for fd in list(self._pipes) if last_call else ready:
                data = os.read(fd, _READ_BYTES) if fd in ready else b""
                pipe = self._pipes[fd]
                pipe.copy.write(data)
                pipe.tail = (pipe.tail + data)[-_TAIL_BYTES:]
                pipe.merger.add(pipe.source, data, now)
                if not data:
                    poller.unregister(fd)
                    del self._pipes[fd]
            due = min([merger.flush(now) for merger in mergers])


def _own_stream(name: str) -> int | TextIO | None:
    """The descriptor, which takes any bytes, unless a notebook has replaced the stream."""
    stream: TextIO | None = getattr(sys, name)
    if stream is None or stream is not getattr(sys, f"__{name}__"):
        return stream
    stream.flush()
    return stream.fileno()


def _streams_share_a_file() -> bool:
    try:
        return os.path.sameopenfile(1, 2)
    except OSError:
        return False


def _write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # Another program made the shared stream non-blocking.
            select.select([], [fd], [])
