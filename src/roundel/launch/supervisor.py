"""Runs a job from start to end, and decides which rank is to blame if it fails."""

import contextlib
import os
import queue
import resource
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from roundel.cluster.placement import place, thread_variables
from roundel.core.rendezvous import Server, own_addresses
from roundel.core.rendezvous.server import OPEN_FILES
from roundel.launch.environment import rank_variables, rendezvous_variables
from roundel.launch.job import Failure, Interruption, Job, LaunchError
from roundel.launch.local import LocalStarter
from roundel.launch.names import is_this_host
from roundel.launch.output import Output
from roundel.launch.starter import (
    Exit,
    Finished,
    News,
    RankPlan,
    Reached,
    Site,
    Starter,
    Trouble,
)

SUSPECT_GRACE_S = 5.0  # For a rank that left before the one that failed to show how it ends.
_LINGER_S = 1.0  # For what ranks leave behind, such as a `tee`, to finish its output.
_FILES_PER_LOCAL_RANK, _FILES_PER_HOST, _OTHER_FILES = 7, 3, OPEN_FILES + 256


class Supervisor:
    """Good for one run of one job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_here = len(job.hosts) == 1 and is_this_host(job.hosts[0].name)
        self._events: queue.SimpleQueue[News | Interruption] = queue.SimpleQueue()
        self._host_of: dict[int, str] = {}
        self._codes: dict[int, int] = {}  # Of the ranks that ended without our doing.
        self._has_failed = False
        self._sites: Sequence[Site] = ()
        self._trouble: Trouble | None = None
        self._interruption: Interruption | None = None
        self.results: list[bytearray] = []  # Of the job's call, by rank, after a success.

    def interrupt(self, number: int) -> None:
        """Ends the job; a second SIGINT cuts the grace time short. Safe in a signal handler."""
        self._events.put(Interruption(signal.Signals(number)))

    def run(self) -> Failure | Interruption | None:
        """Returns None on success. However it ends, no process of the job is left.

        Raises LaunchError or HostError if the job can't start, and HostError if it loses a host.
        """
        job = self._job
        # One error from here beats a traceback from every rank.
        timeline = job.settings.timeline
        _allow_open_files(job, self._is_here)
        addresses = [] if self._is_here else own_addresses(job.full_environ)
        hosts = [host.name for host in job.hosts for _ in range(host.slots)] if addresses else []
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(Server(job.size, addresses, hosts))
            output = Output(job, lambda: self.interrupt(signal.SIGPIPE))
            stack.callback(output.close)
            stack.callback(self._drain, output)
            output.open()
            if timeline and is_this_host(job.hosts[0].name):  # It may lie in the output's folder.
                _check_timeline(Path(timeline))
            starter = stack.enter_context(contextlib.closing(self._starter(output, addresses)))
            starter.reach()
            while not self._sites and self._goes_on():
                self._note(self._events.get(), server)
            if self._goes_on():
                starter.start(self._plans(server, output))
                self._watch(server)
            blamed = self._blame(server)
            if blamed is None and self._goes_on():
                output.wait(_LINGER_S)
            self._stop(starter)
        if blamed is not None:
            rank, left_earlier = blamed
            code, host = self._codes[rank], self._host_of[rank]
            return Failure(rank, code, host, left_earlier, output.last_errors(rank))
        if self._trouble is not None:
            raise self._trouble.explain()
        if job.call:
            self.results = [output.result(rank) for rank in range(job.size)]
        return self._interruption

    def _starter(self, output: Output, addresses: list[str]) -> Starter:
        job, notify = self._job, self._events.put
        if job.program is None and self._is_here:
            return LocalStarter(job, output, notify)
        # Imported late, to keep asyncio out of the start-up time of a job on one host.
        from roundel.launch.ssh import SshStarter
        from roundel.launch.tasks import TaskStarter

        if job.program is None:
            return SshStarter(job, output, notify)
        return TaskStarter(job, output, notify, addresses)

    def _plans(self, server: Server, output: Output) -> dict[int, RankPlan]:
        job = self._job
        shares: list[tuple[int, ...]] = []
        fewest_threads = []
        for site in self._sites:
            ranks = len(site.ranks)
            if site.is_bound:
                shares += [()] * ranks
                fewest_threads.append(max(1, min(len(site.cores), site.quota // ranks)))
            else:
                placement = place(ranks, site.cores, site.quota, job.bind)
                shares += placement.cpus
                fewest_threads.append(placement.threads)
            self._host_of |= dict.fromkeys(site.ranks, site.name)
        # The same on every host, for the reasons that `Placement` gives.
        threads = thread_variables(min(fewest_threads), job.full_environ)
        common = {**threads, "PYTHONUNBUFFERED": "1"}
        common |= rendezvous_variables(self._sites, server.ticket.endpoints)
        plans = {}
        places = rank_variables(self._sites, job.transport, job.ranks_choose)
        for (rank, host), cpus, own in zip(self._host_of.items(), shares, places, strict=True):
            plans[rank] = RankPlan(rank, common | own | server.variables(rank), cpus)
            if job.verbose:
                where = "CPUs " + ",".join(map(str, cpus)) if cpus else "any CPU that it is given"
                output.say(f"Rank {rank} runs on {host}, on {where}.")
        if job.verbose and threads:
            output.say("Ranks get " + " ".join(map("=".join, threads.items())) + ".")
        return plans

    def _goes_on(self) -> bool:
        return self._interruption is None and self._trouble is None

    def _note(self, event: News | Interruption, server: Server) -> None:
        if isinstance(event, Exit):
            self._codes[event.rank] = event.code
            self._has_failed |= event.code != 0
            server.rank_exited(event.rank)
        elif isinstance(event, Reached):
            self._sites = event.sites
        elif isinstance(event, Trouble):
            self._trouble = event
        elif isinstance(event, Interruption):
            self._interruption = event

    def _watch(self, server: Server) -> None:
        """Returns when all ranks have ended, or the first to fail is known, or on a signal."""
        deadline = None
        while len(self._codes) < self._job.size and self._goes_on():
            if self._has_failed:
                if not self._suspects(server):
                    return
                deadline = deadline or time.monotonic() + SUSPECT_GRACE_S
            try:
                event = self._events.get(timeout=deadline and max(0, deadline - time.monotonic()))
            except queue.Empty:
                return
            self._note(event, server)

    def _in_order(self, server: Server) -> tuple[list[int], int | None]:
        """The ranks that left before the first that is known to have failed, and that rank.

        A rank that raises may take longer to exit than the ranks that fail because of it, so the
        order of leaving counts and not that of exits. Others can notice a death before the kernel
        closes the dead rank's connection, so a rank that a signal tore out of its world goes first,
        and those that left a failed world go last.
        """
        departures = server.departures()
        departures.sort(key=lambda each: each.follows)
        departures.sort(key=lambda each: not (each.abrupt and self._codes.get(each.rank, 0) < 0))
        ranks = [each.rank for each in departures]
        # A failed rank is missing only if a process that it left behind has taken its place.
        ranks += sorted(self._codes.keys() - ranks)
        for position, rank in enumerate(ranks):
            if self._codes.get(rank):
                return ranks[:position], rank
        return ranks, None

    def _suspects(self, server: Server) -> bool:
        earlier, first = self._in_order(server)
        return any(rank not in self._codes for rank in earlier) or (
            not earlier and _follows(first, server)
        )

    def _blame(self, server: Server) -> tuple[int, int | None] | None:
        earlier, rank = self._in_order(server)
        if rank is None or (self._trouble and _follows(rank, server)):
            return None
        return rank, earlier[0] if earlier else None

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


def _follows(rank: int | None, server: Server) -> bool:
    return any(each.follows for each in server.departures() if each.rank == rank)


def _check_timeline(path: Path) -> None:
    """Leaves no trace: an earlier timeline stays until rank 0 starts the new one."""
    try:
        is_new = not os.path.lexists(path)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
        if is_new:
            path.unlink()
    except OSError as error:
        raise LaunchError(f"Can't write the timeline {str(path)!r}: {error.strerror}.") from None


def _allow_open_files(job: Job, is_here: bool) -> None:
    per_rank = 2 * (job.output_dir is not None) + _FILES_PER_LOCAL_RANK * is_here
    needed = job.size * per_rank + max(host.slots for host in job.hosts)
    needed += len(job.hosts) * _FILES_PER_HOST + _OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed > hard:
        raise LaunchError(f"{job.size} processes need {needed} open files; `ulimit -Hn` is {hard}.")
    if needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
