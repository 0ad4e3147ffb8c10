"""Runs a job from start to end, whatever fails and whichever signal comes."""

import contextlib
import math
import os
import queue
import resource
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from roundel.core.rendezvous import Server, own_addresses
from roundel.core.rendezvous.server import OPEN_FILES
from roundel.launch.environment import rank_variables, rendezvous_variables, torch_variables
from roundel.launch.job import Failure, Interruption, Job, LaunchError
from roundel.launch.keeper import ENDING
from roundel.launch.local import LocalStarter
from roundel.launch.names import is_this_host
from roundel.launch.output import Output
from roundel.launch.plans import share_out
from roundel.launch.starter import (
    Exit,
    Finished,
    Notify,
    RankPlan,
    Reached,
    Reins,
    Signalled,
    Site,
    Starter,
    Trouble,
)
from roundel.launch.verdict import Findings, fatal_fault, investigate, judge

SUSPECT_GRACE_S = 5.0  # For a rank that left before the one that failed to show how it ends.
_NOTICE_S = 2.0  # For the other ranks to get their errors, and to end by themselves.
_ECHO_S = 0.1  # A wrapper such as `timeout` makes two signals of one Ctrl-C.
_LONGEST_WAIT_S = 3600.0
LINGER_S = 1.0  # For what ranks leave behind, such as a `tee`, to finish its output.
_FILES_PER_LOCAL_RANK, _FILES_PER_HOST, _OTHER_FILES = 7, 3, OPEN_FILES + 256


class Supervisor:
    """Good for one run of one job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_here = _is_here(job)
        # News, an Interruption, or None, which says that a rank has reported a fault.
        self._events: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._root = 0  # The process that is rank 0.
        self._host_of: dict[int, str] = {}
        self._codes: dict[int, int] = {}  # Of the ranks that ended without our doing.
        self._last_codes: dict[int, int] = {}
        self._has_failed = False
        self._ctrl_c_at = -math.inf
        self._is_warned = False  # By SIGUSR1.
        self._saving_until = 0.0
        self._sites: Sequence[Site] = ()
        self._trouble: Trouble | None = None
        self._interruption: Interruption | None = None
        self.results: list[bytearray] = []  # Of the job's call, by rank, after a success.
        self.written: dict[str, int] = {}  # As the server's.

    def interrupt(self, number: int) -> None:
        """Passes a signal on to the ranks. Safe in a signal handler.

        All but SIGUSR1 end the job, and a second SIGINT cuts the grace time short.
        """
        if number == signal.SIGINT:
            before, self._ctrl_c_at = self._ctrl_c_at, time.monotonic()
            if self._ctrl_c_at - before < _ECHO_S:
                return
        self._events.put(Interruption(signal.Signals(number)))

    def run(self) -> Failure | Interruption | None:
        """Returns None on success. However it ends, no process of the job is left.

        Raises LaunchError or HostError if the job can't start, and HostError if it loses a host.
        """
        job = self._job
        # One error from here beats a traceback from every rank.
        timeline = job.settings.timeline
        _allow_open_files(job, self._is_here)
        with contextlib.ExitStack() as stack:
            output = Output(job, lambda: self.interrupt(signal.SIGPIPE))
            stack.callback(output.close)
            stack.callback(self._drain, output)
            output.open()
            # It may lie in the output's folder.
            if timeline and job.hosts and is_this_host(job.hosts[0].name):
                _check_timeline(Path(timeline))
            findings = self._conduct(stack, output)
        if findings and (stop := self._stop_at_a_commit(findings)):
            return stop
        return self._outcome(findings, output)

    def _conduct(self, stack: contextlib.ExitStack, output: Output) -> Findings | None:
        """Starts the ranks, and returns when they are gone. None if they never started."""
        job, notify = self._job, self._events.put
        addresses = self._addresses()
        hosts = [host.name for host in job.hosts for _ in range(host.slots)] if addresses else []
        server = Server(job.size, addresses, hosts, on_fault=lambda: notify(None))
        stack.callback(server.close)
        self.written = server.written
        starter = make_starter(output, addresses, job, notify)
        stack.callback(starter.close)
        starter.reach()
        while not self._sites and self._goes_on():
            self._note(self._events.get(), server, starter)
        findings = None
        if self._goes_on():
            starter.start(self._plans(server, output))
            findings = self._watch(server, starter)
            if not findings.has_failed and self._goes_on():
                output.wait(LINGER_S)
        self._end(starter, findings, server)
        return findings

    def _addresses(self) -> list[str]:
        if self._job.lender:
            return self._job.lender.addresses
        return [] if self._is_here else own_addresses(self._job.full_environ)

    def _outcome(self, findings: Findings | None, output: Output) -> Failure | Interruption | None:
        if findings and findings.has_failed and not self._blames_host(findings):
            if self._is_warned and self._codes.get(findings.first or 0) == -signal.SIGUSR1:
                return Interruption(signal.SIGUSR1)
            if set(self._codes.values()) == {os.EX_TEMPFAIL} and self._is_root_overdue():
                why = (
                    f"rank 0 on {self._host_of[self._root]} had not exited "
                    f"{self._job.settings.grace_s:g} s after another rank stopped at a commit, "
                    "so that commit may not be saved. See --grace-time."
                )
                code = self._last_codes[self._root]
                return Failure(why, self._root, code, output.last_errors(self._root))
            return judge(findings, self._codes, self._last_codes, self._host_of, output.last_errors)
        if self._trouble is not None:
            raise self._trouble.explain()
        if self._job.call:
            self.results = [output.result(rank) for rank in self._job.ranks]
        return self._interruption

    def _plans(self, server: Server, output: Output) -> dict[int, RankPlan]:
        job, sites = self._job, self._sites
        self._host_of = {rank: site.name for site in sites for rank in site.ranks}
        common = rendezvous_variables(sites, server.ticket.endpoints)
        places = rank_variables(sites, job.transport, job.ranks_choose)
        if job.sets_torch_variables:
            places = (own | torch_variables(own) for own in places)
        shares = share_out(job, sites, output.say).items()
        return {
            rank: replace(
                plan, variables={**plan.variables, **common, **own} | server.variables(rank)
            )
            for (rank, plan), own in zip(shares, places, strict=True)
        }

    def _goes_on(self) -> bool:
        return self._interruption is None and self._trouble is None

    def _note(self, event: object, server: Server, starter: Starter) -> None:
        if isinstance(event, Exit):
            self._codes[event.rank] = self._last_codes[event.rank] = event.code
            self._has_failed |= event.code != 0
            server.rank_exited(event.rank)
            if event.code == os.EX_TEMPFAIL and self._may_stop():
                self._saving_until = time.monotonic() + self._job.settings.grace_s
        elif isinstance(event, Reached):
            self._sites = event.sites
        elif isinstance(event, Trouble):
            self._trouble = self._trouble or event
        elif event is None:
            self._has_failed |= fatal_fault(server) is not None
        else:
            self._note_signal(event, starter, has_started=bool(self._host_of))

    def _note_signal(self, event: object, starter: Reins, has_started: bool) -> None:
        if isinstance(event, Signalled) and event.number == signal.SIGUSR1:
            self._warn()
        elif isinstance(event, Signalled):
            self._interruption = self._interruption or Interruption(signal.Signals(event.number))
        elif isinstance(event, Interruption) and event.signal == signal.SIGUSR1 and has_started:
            self._warn()
            starter.forward(event.signal)
        elif isinstance(event, Interruption):
            self._interruption = self._interruption or event

    def _warn(self) -> None:
        self._is_warned = True
        self._saving_until = time.monotonic() + self._job.settings.grace_s

    def _may_stop(self) -> bool:
        """Whether ranks may stop at a commit. A script may also name its own checkpoint folder."""
        return bool(self._job.settings.checkpoint_dir or self._is_warned or self._interruption)

    def _is_root_overdue(self) -> bool:
        was_ended = self._root in self._last_codes.keys() - self._codes.keys()
        return was_ended and 0 < self._saving_until <= time.monotonic()

    def _stop_at_a_commit(self, findings: Findings) -> Interruption | None:
        """If the ranks have made one. A signal that has reached only them counts as SIGTERM."""
        has_saved = self._last_codes.get(self._root) == os.EX_TEMPFAIL and self._may_stop()
        if not has_saved or findings.fatal or set(self._codes.values()) - {0, os.EX_TEMPFAIL}:
            return None
        if self._trouble and self._last_codes.keys() - self._codes.keys():
            return None  # The signal was our own, after the loss of a host.
        cause = Interruption(signal.SIGUSR1 if self._is_warned else signal.SIGTERM)
        cause = self._interruption or cause
        return replace(cause, is_saved=cause.signal in (signal.SIGUSR1, signal.SIGTERM))

    def _watch(self, server: Server, starter: Starter) -> Findings:
        """Returns when all ranks have ended, or a failure has run its course, or on a signal."""
        failed_at, deadline, killed = None, math.inf, None
        while len(self._codes) < self._job.size and self._goes_on():
            if self._has_failed and self._events.empty():
                findings = investigate(server, self._codes)
                if findings.frozen not in (None, killed):
                    starter.kill(killed := findings.frozen)
                failed_at = failed_at or time.monotonic()
                patience_s = _NOTICE_S if server.has_answered() else 0
                if findings.is_open or findings.fatal:
                    patience_s = SUSPECT_GRACE_S
                deadline = max(failed_at + patience_s, self._saving_until)
                if not findings.has_failed:  # The ranks have formed a new world.
                    self._has_failed, failed_at, deadline = False, None, math.inf
                elif deadline <= time.monotonic():
                    break
            with contextlib.suppress(queue.Empty):
                timeout_s = min(max(0, deadline - time.monotonic()), _LONGEST_WAIT_S)
                self._note(self._events.get(timeout=timeout_s), server, starter)
        if self._interruption:  # A scheduler's signal may have reached a rank before it did us.
            own = -self._interruption.signal
            self._codes = {rank: code for rank, code in self._codes.items() if code != own}
        return investigate(server, self._codes)

    def _blames_host(self, findings: Findings) -> bool:
        """Whether the ranks have only noticed the loss of a host."""
        if self._trouble is None:
            return False
        if findings.frozen is not None:
            return findings.frozen not in self._codes
        return findings.follows and not findings.fatal

    def _end(self, starter: Reins, findings: Findings | None, server: Server | None = None) -> None:
        cause = self._interruption
        is_running = findings and not findings.has_failed and self._trouble is None
        grace_ends = math.inf
        if cause and cause.signal in ENDING and is_running:
            grace_ends = time.monotonic() + self._job.settings.grace_s
            starter.forward(cause.signal)
        else:
            starter.stop()
        overdue = []
        while not isinstance(event := self._events.get(), Finished):
            if isinstance(event, Exit):
                self._last_codes[event.rank] = event.code
                if server and grace_ends < math.inf:  # Or `init` would wait out the grace time.
                    server.rank_exited(event.rank)
                if event.code == -signal.SIGKILL and time.monotonic() > grace_ends:
                    overdue.append(event.rank)
            elif isinstance(event, Interruption) and event.signal != signal.SIGUSR1:
                if self._interruption and event.signal == signal.SIGINT:
                    starter.kill()
                self._interruption = self._interruption or event
            elif isinstance(event, Interruption) and is_running:
                starter.forward(event.signal)
        if cause:
            self._interruption = Interruption(cause.signal, overdue)

    def _drain(self, output: Output) -> None:
        """Waits for the reader of the output, however slow, unless a signal has asked for haste."""
        output.finish()
        while not output.wait(LINGER_S) and self._interruption is None:
            with contextlib.suppress(queue.Empty):
                event = self._events.get_nowait()
                if isinstance(event, Interruption) and event.signal != signal.SIGUSR1:
                    self._interruption = event


def make_starter(output: Output, addresses: list[str], job: Job, notify: Notify) -> Starter:
    if job.lender:
        return job.lender.starter(job, output, notify)
    if job.program is None and _is_here(job):
        return LocalStarter(job, output, notify)
    # Imported late, to keep asyncio out of the start-up time of a job on one host.
    from roundel.launch.ssh import SshStarter
    from roundel.launch.tasks import TaskStarter

    if job.program is None:
        return SshStarter(job, output, notify)
    return TaskStarter(job, output, notify, addresses)


def _is_here(job: Job) -> bool:
    return not job.lender and len(job.hosts) == 1 and is_this_host(job.hosts[0].name)


def _check_timeline(path: Path) -> None:
    """Leaves no trace: an earlier timeline stays until rank 0 starts the new one."""
    try:
        is_new = not os.path.lexists(path)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
        if is_new:
            path.unlink()
    except OSError as error:
        raise LaunchError(f"Can't write the timeline {str(path)!r}: {error.strerror}.") from None


def allow_many_open_files() -> None:
    """For a job whose size is not known yet."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


def _allow_open_files(job: Job, is_here: bool) -> None:
    per_rank = 2 * (job.output_dir is not None) + _FILES_PER_LOCAL_RANK * is_here
    needed = job.size * per_rank + max((host.slots for host in job.hosts), default=0)
    needed += len(job.hosts) * _FILES_PER_HOST + _OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed > hard:
        raise LaunchError(f"{job.size} processes need {needed} open files; `ulimit -Hn` is {hard}.")
    if needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
