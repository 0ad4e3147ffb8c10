"""Runs a job from start to end, and decides which rank is to blame if it fails."""

import contextlib
import os
import queue
import resource
import signal
import socket
import time
from pathlib import Path

from roundel.cluster.placement import place, thread_variables
from roundel.cluster.topology import cap_by_quota, read_cores
from roundel.core.rendezvous import Server
from roundel.core.rendezvous.server import SPARE_CONNECTIONS
from roundel.core.settings import Settings
from roundel.launch.environment import rank_variables
from roundel.launch.job import Failure, Interruption, Job, LaunchError
from roundel.launch.local import LocalStarter
from roundel.launch.output import Output
from roundel.launch.starter import Exit, Finished, RankPlan, Starter

SUSPECT_GRACE_S = 5.0  # For a rank that left before the one that failed to show how it ends.
_LINGER_S = 1.0  # For what ranks leave behind, such as a `tee`, to finish its output.
_FILES_PER_RANK, _OTHER_FILES = 7, SPARE_CONNECTIONS + 256


class Supervisor:
    """Good for one run of one job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._host = socket.gethostname()
        self._events: queue.SimpleQueue[Exit | Finished | Interruption] = queue.SimpleQueue()
        self._codes: dict[int, int] = {}  # Of the ranks that ended without our doing.
        self._interruption: Interruption | None = None

    def interrupt(self, number: int) -> None:
        """Ends the job; a second SIGINT cuts the grace time short. Safe in a signal handler."""
        self._events.put(Interruption(signal.Signals(number)))

    def run(self) -> Failure | Interruption | None:
        """Returns None on success. However it ends, no process of the job is left."""
        # One error from here beats a traceback from every rank.
        settings = Settings.read(self._job.environ)
        _allow_open_files(self._job.size)
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(Server(self._job.size))
            output = Output(self._job, lambda: self.interrupt(signal.SIGPIPE))
            stack.callback(output.close)
            stack.callback(self._drain, output)
            starter = stack.enter_context(contextlib.closing(LocalStarter()))
            self._start(starter, server, output, settings)
            self._watch(server)
            blamed = self._blame(server)
            if blamed is None and self._interruption is None:
                output.wait(_LINGER_S)
            self._stop(starter)
        if blamed is None:
            return self._interruption
        rank, left_earlier = blamed
        return Failure(rank, self._codes[rank], self._host, left_earlier, output.last_errors(rank))

    def _start(self, starter: Starter, server: Server, output: Output, settings: Settings) -> None:
        job = self._job
        cores = read_cores()
        placement = place(job.size, cores, cap_by_quota(len(cores)), job.bind)
        threads = thread_variables(placement.threads, job.environ)
        plans = []
        for rank, cpus in enumerate(placement.cpus):
            variables = rank_variables(rank, job.size, self._host) | server.variables(rank)
            stdout, stderr = output.open(rank, "stdout"), output.open(rank, "stderr")
            plans.append(RankPlan(rank, variables, cpus, stdout, stderr))
            if job.verbose:
                where = "CPUs " + ",".join(map(str, cpus)) if cpus else "any CPU"
                output.say(f"Rank {rank} runs on {self._host}, on {where}.")
        if settings.timeline:  # Only now, because it may lie in the new folder of the output.
            _check_timeline(Path(settings.timeline))
        if job.verbose and threads:
            output.say("Ranks get " + " ".join(map("=".join, threads.items())) + ".")
        environ = {**job.environ, **threads, "PYTHONUNBUFFERED": "1"}
        starter.start(job.command, environ, plans, self._events.put)
        output.start()

    def _watch(self, server: Server) -> None:
        """Returns when all ranks have ended, or the first to fail is known, or on a signal."""
        deadline = None
        while len(self._codes) < self._job.size and self._interruption is None:
            if any(self._codes.values()):
                if not self._suspects(server):
                    return
                deadline = deadline or time.monotonic() + SUSPECT_GRACE_S
            try:
                event = self._events.get(timeout=deadline and max(0, deadline - time.monotonic()))
            except queue.Empty:
                return
            if isinstance(event, Exit):
                self._codes[event.rank] = event.code
                server.rank_exited(event.rank)
            elif isinstance(event, Interruption):
                self._interruption = event

    def _in_order(self, server: Server) -> tuple[list[int], int | None]:
        """The ranks that left before the first that is known to have failed, and that rank.

        A rank that raises may take longer to exit than the ranks that fail because of it, so the
        order of leaving counts and not that of exits. A rank that a signal tore out of its world
        goes first, because others can notice its death before the kernel closes its connection.
        """
        departures = server.departures()
        departures.sort(key=lambda each: not (each.abrupt and self._codes.get(each.rank, 0) < 0))
        ranks = [each.rank for each in departures]
        # A failed rank is missing only if a process that it left behind has taken its place.
        ranks += sorted(self._codes.keys() - ranks)
        for position, rank in enumerate(ranks):
            if self._codes.get(rank):
                return ranks[:position], rank
        return ranks, None

    def _suspects(self, server: Server) -> bool:
        earlier, _ = self._in_order(server)
        return any(rank not in self._codes for rank in earlier)

    def _blame(self, server: Server) -> tuple[int, int | None] | None:
        earlier, rank = self._in_order(server)
        return None if rank is None else (rank, earlier[0] if earlier else None)

    def _stop(self, starter: Starter) -> None:
        starter.stop()
        while not isinstance(event := self._events.get(), Finished):
            if isinstance(event, Interruption):
                if event == self._interruption and event.signal == signal.SIGINT:
                    starter.kill()
                self._interruption = self._interruption or event

    def _drain(self, output: Output) -> None:
        """Waits for the reader of the output, however slow, unless a signal has asked for haste."""
        output.finish()
        while not output.wait(_LINGER_S) and self._interruption is None:
            with contextlib.suppress(queue.Empty):
                if isinstance(event := self._events.get_nowait(), Interruption):
                    self._interruption = event


def _check_timeline(path: Path) -> None:
    """Leaves no trace: an earlier timeline stays until rank 0 starts the new one."""
    try:
        is_new = not os.path.lexists(path)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
        if is_new:
            path.unlink()
    except OSError as error:
        raise LaunchError(f"Can't write the timeline {str(path)!r}: {error.strerror}.") from None


def _allow_open_files(ranks: int) -> None:
    needed = ranks * _FILES_PER_RANK + _OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed > hard:
        raise LaunchError(f"{ranks} processes need {needed} open files; `ulimit -Hn` is {hard}.")
    if needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
