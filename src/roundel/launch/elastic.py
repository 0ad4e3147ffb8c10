"""Runs an elastic job whose ranks re-form in place. `steward` has the rules."""

import contextlib
import functools
import os
import queue
import signal
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from roundel.cluster.hosts import Host
from roundel.core.errors import SHUT_DOWN
from roundel.core.rendezvous import MAX_RANKS, Server
from roundel.core.rendezvous.desk import Call, Desk
from roundel.core.rendezvous.network import LOOPBACK
from roundel.core.rendezvous.seating import Process
from roundel.core.rendezvous.tether import Change, Seat
from roundel.launch.environment import place_variables, rendezvous_variables
from roundel.launch.job import Failure, Interruption, Job, LaunchError
from roundel.launch.names import is_this_host
from roundel.launch.output import Output
from roundel.launch.plans import share_out
from roundel.launch.pool import Pool
from roundel.launch.route import Wishes
from roundel.launch.squads import Squad, SquadNews, Squads
from roundel.launch.starter import Exit, Finished, RankPlan, Reached, Site, Trouble
from roundel.launch.steward import Loss, Steward, name
from roundel.launch.supervisor import LINGER_S, Supervisor, allow_many_open_files, make_starter
from roundel.launch.verdict import Findings, ending

_TICK_S = 0.1
_LONGEST_STEP_S = 1.0  # Time for which the launcher was suspended doesn't count against anyone.


class ElasticSupervisor(Supervisor):
    """It carries out the steward's `Orders`."""

    def __init__(self, job: Job, wishes: Wishes) -> None:
        super().__init__(job)
        assert job.elastic is not None
        self._wishes, self._rules = wishes, job.elastic
        self._squad_of: dict[int, Squad] = {}
        self._troubled: list[Squad] = []

    def start(self, host: Host, processes: Sequence[Process]) -> None:
        everyone = self._steward.seating.processes
        first = everyone.index(processes[0])
        local_size = max(sum(each.host == host.name for each in everyone), processes[-1].slot + 1)
        cross_ranks = Counter(each.slot for each in everyone[:first])
        cross_sizes = Counter(each.slot for each in everyone)
        places = {}
        for rank, process in enumerate(processes, first):  # If nothing fails before it joins.
            places[process] = place_variables(
                self._job.transport,
                host.name,
                (rank, len(everyone)),
                (process.slot, local_size),
                (cross_ranks[process.slot], cross_sizes[process.slot]),
            )
        if lender := self._job.lender:  # Each of its slots may go without the others.
            for process in processes:
                lender.book(process.number, host.name, process.slot)
            for process, place in places.items():
                self._launch(host, {process: place})
        else:
            self._launch(host, places)

    def _launch(self, host: Host, places: dict[Process, dict[str, str]]) -> None:
        processes = list(places)
        numbers = range(processes[0].number, processes[-1].number + 1)
        slots = max(min(host.slots, self._rules.max_np or MAX_RANKS), processes[-1].slot + 1)
        squad = self._squads.launch(host, numbers, functools.partial(self._plan, places, slots))
        self._squad_of |= dict.fromkeys(numbers, squad)

    def kill(self, process: Process) -> None:
        squad = self._squad_of.pop(process.number)
        self._server.rank_exited(process.number)
        is_last = not any(number in self._squad_of for number in squad.processes)
        self._squads.end(squad, [process.number], is_last)
        if self._job.lender:
            self._job.lender.release(process.number)

    def seat(self, process: Process, seat: Seat) -> None:
        self._desk.seat(process.number, seat)

    def announce(self, process: Process, change: Change) -> None:
        self._desk.announce(process.number, change)

    def fail(self, process: Process, reason: str) -> None:
        self._desk.fail(process.number, reason)

    def say(self, text: str) -> None:
        self._output.say(text)

    def _conduct(self, stack: contextlib.ExitStack, output: Output) -> Findings:
        job, notify, self._output = self._job, self._events.put, output
        allow_many_open_files()
        pool = stack.enter_context(contextlib.closing(Pool(job, output.say, lambda: None)))
        pool.start(is_interrupted=lambda: not self._events.empty())
        addresses = self._addresses()
        self._server = stack.enter_context(Server(MAX_RANKS, addresses))
        self._desk = Desk(addresses, self._server.ticket.secret, notify)
        stack.callback(self._desk.close)
        starters = functools.partial(make_starter, output, addresses)
        self._squads = Squads(job, self._wishes, output, starters, notify)
        stack.callback(self._squads.close)
        timeout_s, is_lent = job.settings.start_timeout_s, job.lender is not None
        self._steward = steward = Steward(self._rules, timeout_s, pool, self, is_lent)
        then = time.monotonic()
        while self._goes_on():
            if self._events.empty():
                before, then = then, time.monotonic()
                steward.act(min(then - before, _LONGEST_STEP_S))
                if steward.is_over:
                    break
            with contextlib.suppress(queue.Empty):
                self._take(self._events.get(timeout=_TICK_S))
        return self._wind_up()

    def _addresses(self) -> list[str]:
        is_listed = not (self._is_here or self._rules.discovery or self._job.lender)
        if is_listed and all(is_this_host(host.name) for host in self._job.hosts):
            return [LOOPBACK]
        return super()._addresses()

    def _plan(
        self, places: dict[Process, dict[str, str]], slots: int, site: Site
    ) -> dict[int, RankPlan]:
        numbers = {process.slot: process.number for process in places}
        ranks = [numbers.get(slot, -1 - slot) for slot in range(slots)]
        shares = share_out(self._job, [replace(site, ranks=ranks)], self.say)
        common = rendezvous_variables([site], self._server.ticket.endpoints)
        plans = {}
        for process, place in places.items():
            share, number = shares[process.number], process.number
            variables = {**share.variables, **common, **self._server.variables(number), **place}
            variables |= self._desk.variables(number)
            plans[number] = replace(share, variables=variables)
        return plans

    def _take(self, event: object) -> None:
        if isinstance(event, Call):
            self._steward.hear(event)
        elif isinstance(event, SquadNews):
            self._take_news(event.squad, event.news)
        elif isinstance(event, Exit):
            self._take_exit(event)
        else:
            self._note_signal(event, self._squads, has_started=bool(self._steward.world))

    def _take_exit(self, event: Exit) -> None:
        steward, process = self._steward, self._steward.running.get(event.rank)
        if process is None:
            return
        self._last_codes[event.rank] = event.code
        is_member = process in steward.seating.members
        if is_member and event.code == os.EX_TEMPFAIL and self._may_stop():
            steward.finish(process)
        elif not is_member and event.code == -signal.SIGUSR1 and self._is_warned:
            steward.dismiss(process)
        elif event.how:
            steward.lose(process, event.how, event.code)
        else:
            steward.exited(event.rank, event.code)

    def _take_news(self, squad: Squad, news: object) -> None:
        steward = self._steward
        if isinstance(news, Reached):
            self._begin(squad, news.sites[0])
        elif isinstance(news, Trouble | Finished):
            if isinstance(news, Trouble) and squad.trouble is None:
                squad.trouble = news
                self._troubled.append(squad)
            for process in filter(None, map(steward.running.get, squad.processes)):
                steward.lose(process, "is out of reach" if squad.has_started else "can't start")
        if isinstance(news, Finished):
            self._squads.forget(squad)
            if squad.trouble is not None:
                self._troubled.remove(squad)
                self._say_trouble(squad.trouble)

    def _begin(self, squad: Squad, site: Site) -> None:
        try:
            self._squads.begin(squad, site)
        except (LaunchError, OSError) as error:  # As when the command is gone, or memory is short.
            if not self._steward.seating.generation:
                raise
            cause = error
            self._take_news(squad, Trouble(lambda: cause))
        for number in squad.processes:  # Those that were dismissed while it was on its way.
            if number not in self._steward.running:
                self._squads.end(squad, [number], is_last=False)

    def _say_trouble(self, trouble: Trouble) -> None:
        error = trouble.explain()
        if isinstance(error, LaunchError) and not self._steward.seating.generation:
            raise error
        self.say(str(error).removeprefix("The job failed: "))

    def _wind_up(self) -> Findings:
        steward = self._steward
        self._root = next((each.number for each in steward.world), 0)
        for process in list(steward.running.values()):
            if process.request and not process.generation:
                self.kill(process)
        if steward.given_up is None:
            self._desk.refuse(self._squad_of, "the job is ending.")  # Not to those being killed.
        self._output.seal()
        has_failed = steward.given_up is not None or (steward.is_over and steward.has_open_loss)
        self._codes = {each.process.number: each.code for each in steward.losses if has_failed}
        findings = Findings(None, None, 0 if has_failed else None, False, [], False)
        if not has_failed and self._goes_on():
            self._output.wait(LINGER_S)
        self._end(self._squads, findings)
        return findings

    def _outcome(self, findings: Findings | None, output: Output) -> Failure | Interruption | None:
        steward = self._steward
        if findings is None or not findings.has_failed:
            stopped = [p for p in steward.world if self._last_codes.get(p.number) == os.EX_TEMPFAIL]
            if stopped and not self._interruption:  # But not with the others, at a commit.
                why = f"{name(stopped[0])} on {stopped[0].host} {ending(os.EX_TEMPFAIL)}."
                return Failure(why, stopped[0].number, os.EX_TEMPFAIL)
            if self._job.call:
                self.results = [output.result(each.number) for each in steward.world]
            return self._interruption
        causes = [squad.trouble.explain() for squad in self._troubled if squad.trouble]
        if causes and not steward.seating.generation:
            raise causes[0]
        if not steward.losses:
            return Failure(steward.given_up or "")

        def remoteness(loss: Loss) -> tuple[bool, ...]:
            only_follows = SHUT_DOWN in output.last_errors(loss.process.number)
            return loss.process not in steward.world, only_follows

        loss = min(steward.losses, key=remoteness)
        if self._interruption and loss.code == -self._interruption.signal:
            return self._interruption  # A scheduler's signal has reached the ranks before us.
        if self._is_warned and loss.code == -signal.SIGUSR1:
            return Interruption(signal.SIGUSR1)
        why = loss.why + (f"\nIt can't go on: {steward.given_up}" if steward.given_up else "")
        return Failure(why, loss.process.number, loss.code, output.last_errors(loss.process.number))
